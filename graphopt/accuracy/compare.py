"""Whether two results are the same, up to float rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.errors import quote
from graphopt.ir.weights import Array

_TOLERANCE_BY_BYTES = {1: 0.25, 2: 2e-2, 4: 1e-3, 8: 1e-6}
COARSE_TOLERANCE = 2e-2
"""Quantization and float16 turn a last-bit change into a whole step, so the average counts."""

_CHUNK = 1 << 18


@dataclass(frozen=True)
class OutputError:
    """How far one output is from the reference, in the worst of the runs."""

    name: str
    ok: bool
    absolute: float = 0.0
    relative: float = 0.0
    """The largest |got - want| / (|want| + the root mean square of want)."""
    problem: str = ""
    """A difference that has no size, such as one of shape."""

    def __str__(self) -> str:
        size = f"absolute error {self.absolute:.2g}, relative error {self.relative:.2g}"
        return f"output {quote(self.name)}: {self.problem or size}"


@dataclass(frozen=True)
class CheckResult:
    outputs: tuple[OutputError, ...]
    runs: int

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if not self.ok:
            return str(next(output for output in self.outputs if not output.ok))
        largest = max((output.relative for output in self.outputs), default=0)
        runs = f"{self.runs} run{'s' * (self.runs != 1)}"
        return f"every output agrees in {runs} (largest relative error {largest:.1e})"


def worst(errors: list[OutputError]) -> OutputError:
    return max(errors, key=lambda error: (not error.ok, error.relative))


def compare(name: str, got: Any, want: Any, *, coarse: bool = False) -> OutputError:
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        got, want = np.array([got[key] for key in want]), np.array(list(want.values()))
        if want.dtype.kind == "f":  # Maps hold float32, which Python widened.
            got, want = got.astype(np.float32), want.astype(np.float32)
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        pairs = [compare(name, *pair, coarse=coarse) for pair in zip(got, want)]
        return worst(pairs or [OutputError(name, True)])
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        same = got is None and want is None
        return OutputError(name, same, problem="" if same else "its structure differs")
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        have, need = (f"{array.dtype}{list(array.shape)}" for array in (got, want))
        return OutputError(name, False, problem=f"it is {have}, not {need}")
    if want.dtype.kind in "biuOSU":
        wrong = int(np.count_nonzero(got != want))
        if wrong and coarse and want.itemsize == 1 and want.dtype.kind in "iu":
            wrong = int(np.count_nonzero(abs(got.astype(int) - want) > 1))
        problem = f"{wrong:,} of {want.size:,} elements differ" if wrong else ""
        return OutputError(name, not wrong, problem=problem)
    return _compare_floats(name, got.reshape(-1), want.reshape(-1), coarse)


def _compare_floats(name: str, got: Array, want: Array, coarse: bool) -> OutputError:
    finite = np.isfinite(want)
    if not (finite.all() and np.isfinite(got).all()):
        unusual = np.array_equal(got[~finite], want[~finite], equal_nan=True)
        if not unusual or not np.isfinite(got[finite]).all():
            return OutputError(name, False, problem="NaN or infinity stands in other places")
        got, want = got[finite], want[finite]
    if np.array_equal(got, want):
        return OutputError(name, True)
    typical = _typical_size(want)
    absolute = relative = squares = 0.0
    for start in range(0, want.size, _CHUNK):
        reference = want[start : start + _CHUNK].astype(np.float64)
        gap = abs(got[start : start + _CHUNK].astype(np.float64) - reference)
        absolute = max(absolute, float(gap.max()))
        relative = max(relative, float((gap / (abs(reference) + typical)).max()))
        squares += float(np.square(gap / typical).sum())
    tolerance = _TOLERANCE_BY_BYTES.get(want.itemsize, 0)
    on_average = coarse and math.sqrt(squares / want.size) <= COARSE_TOLERANCE
    return OutputError(name, relative <= tolerance or on_average, absolute, relative)


def _typical_size(values: Array) -> float:
    """The root mean square, without the huge fill values of masks, which would hide any error."""
    sample = abs(values[:: max(values.size // _CHUNK, 1) | 1].astype(np.float64))
    sample = sample[sample < 1e30]
    return max(math.sqrt(float(np.square(sample).mean())) if sample.size else 0.0, 1e-30)
