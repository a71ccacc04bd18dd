"""Rounding to the steps of a quantized type, as models trained for quantization do."""

from __future__ import annotations

from typing import Literal

from onnx_ir import Value

from graphopt.parsers.tensorflow.builder import GraphBuilder, Type
from graphopt.parsers.tensorflow.registry import converts


@converts("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    b: GraphBuilder,
    x: Value,
    low: Value,
    high: Value,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> Value:
    """The range is moved so that zero is one of its steps, and halves round up."""
    first, last = int(narrow_range), 2**num_bits - 1
    scale = b.Div(b.Sub(high, low), last - first)
    zero = b.Floor(b.Add(b.Clip(b.Sub(first, b.Div(low, scale)), first, last), 0.5))
    least, most = (b.Mul(b.Sub(limit, zero), scale) for limit in (first, last))
    steps = b.Mul(b.Sub(b.Min(b.Max(x, least), most), least), b.Reciprocal(scale))
    return b.Where(b.Equal(scale, 0), 0, b.Add(b.Mul(b.Floor(b.Add(steps, 0.5)), scale), least))


@converts("FakeQuantWithMinMaxArgs")
def fake_quantize_to_fixed_range(
    b: GraphBuilder,
    x: Value,
    *,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> Value:
    limits = (b.constant(limit, Type.FLOAT) for limit in (min, max))
    return fake_quantize(b, x, *limits, num_bits=num_bits, narrow_range=narrow_range)


@converts(*(f"QuantizeAndDequantizeV{version}" for version in (2, 3, 4)))
def quantize_and_dequantize(
    b: GraphBuilder,
    x: Value,
    low: Value,
    high: Value,
    bits: Value | None = None,
    *,
    op: str,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool | None = None,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    """The scale is the largest that keeps both ends of the range within the type's steps."""
    count = 2 ** min(b.number(bits, "the number of bits") if bits else num_bits, 64)
    first, last = (narrow_range - count // 2, count // 2 - 1) if signed_input else (0, count - 1)
    others = None if axis == -1 else [n for n in range(b.rank_of(x)) if n != axis]
    is_given = op.endswith("V3") if range_given is None else range_given
    if is_given and others:
        low, high = b.Unsqueeze(low, others), b.Unsqueeze(high, others)
    elif not is_given:
        ends = (
            b.op(f"Reduce{end}", x, others, noop_with_empty_axes=int(others == []))
            for end in ("Min", "Max")
        )
        low, high = ends
    largest = float(b.type_of(x).max)
    from_low, from_high = (
        b.Where(b.Greater(b.Mul(end, step), 0), b.Div(step, end), largest)
        for end, step in ((low, first), (high, last))
    )
    scale, by_low = b.Min(from_low, from_high), b.Less(from_low, from_high)
    unit = b.Where(by_low, b.Div(low, first), b.Div(high, last))
    if is_given:
        least, most = (
            b.Where(by_low, low, b.Mul(unit, first)),
            b.Where(by_low, b.Mul(unit, last), high),
        )
        x = b.Max(b.Min(x, most), least)
    steps = b.Mul(x, scale)
    return b.Mul(b.Floor(b.Add(steps, 0.5)) if round_mode == "HALF_UP" else b.Round(steps), unit)
