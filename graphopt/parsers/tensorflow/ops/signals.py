"""Spectra. ONNX has no complex arithmetic, so one lasts only until its parts are taken."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import Value

from graphopt.errors import UnsupportedError
from graphopt.parsers.tensorflow.builder import GraphBuilder
from graphopt.parsers.tensorflow.registry import converts


@dataclass(frozen=True)
class _Spectrum:
    pairs: Value
    """These are real and imaginary parts, along a last axis."""


@converts("RFFT")
def real_fourier_transform(b: GraphBuilder, x: Value, length: Value) -> _Spectrum:
    count = b.element(b.cast(length), 0)
    fitted = b.Pad(x, b.vector(0, b.Sub(count, b.size_along(x, -1))), None, [-1])
    rows = b.Unsqueeze(b.Flatten(fitted, axis=-1), [2])
    spectra = b.DFT(rows, axis=1, onesided=1)
    return _Spectrum(b.reshape(spectra, b.Shape(x, end=-1), b.Add(b.Div(count, 2), 1), 2))


@converts("ComplexAbs", "Imag", "Real", takes="anything")
def part(b: GraphBuilder, spectrum: object, *, op: str) -> Value:
    if not isinstance(spectrum, _Spectrum):
        raise UnsupportedError("its input is not an RFFT")
    if op == "ComplexAbs":
        return b.ReduceL2(spectrum.pairs, [-1], keepdims=0)
    return b.element(spectrum.pairs, int(op == "Imag"), axis=-1)
