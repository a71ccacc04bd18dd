"""Quantizing and dequantizing, and the products that do both."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.dims import ceildiv, floordiv
from graphopt.ir.forms import normalize_axis
from graphopt.ir.polynomial import product
from graphopt.lowering import scalars as s
from graphopt.lowering.context import Context, Element, NoLowering, lowers
from graphopt.lowering.indexing import Index, replaced
from graphopt.lowering.loop_ir import FLOAT, INT32, Const, Scalar, Tensor, limits
from graphopt.lowering.ops.convolutions import convolve, per_channel
from graphopt.lowering.ops.products import matmul, per_row
from graphopt.lowering.ops.reductions import over

_ROUNDER = 1.5 * 2**23
"""Adding this to a small float32 rounds away its fraction, to even."""


def _quantized(steps: Scalar, zero: Scalar, dtype: ir.DataType) -> Scalar:
    """round(steps) + zero, saturated. The limits are whole, so clamping may come first."""
    steps, zero = s.cast(steps, FLOAT), s.cast(zero, FLOAT)
    least, most = (s.sub(limit, zero) for limit in limits(dtype))
    clamped = s.minimum(s.maximum(steps, least), most)
    return s.cast(s.add(s.sub(s.add(clamped, _ROUNDER), _ROUNDER), zero), dtype)


def _parameter(cx: Context, x: Tensor, parameter: Tensor | None) -> Element:
    """A scale or a zero point: for all of `x`, for each index of an axis, or for each block."""
    if parameter is None or product(parameter.shape) == 1:
        value = Const(INT32, 0) if parameter is None else cx.scalar(parameter)
        return lambda _: value
    axis, block = normalize_axis(cx.attr("axis", 1), len(x.shape)), cx.attr("block_size", 0)
    if block <= 0:
        along = per_channel(cx, parameter, x.shape[axis])
        return lambda index: along(index[axis])
    read = cx.broadcast(parameter, replaced(x.shape, axis, ceildiv(x.shape[axis], block)))
    return lambda index: read(replaced(index, axis, floordiv(index[axis], block)))


@lowers("QuantizeLinear")
def quantize(cx: Context, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    scales, zeros = _parameter(cx, x, scale), _parameter(cx, x, zero)
    precision = ir.DataType(cx.attr("precision", 0) or scale.dtype)
    if not precision.is_floating_point() or precision.bitwidth not in (16, 32):
        raise NoLowering(f"it divides in {precision}")

    def element(index: Index) -> Scalar:
        a, b = (s.cast(s.cast(read(index), precision), FLOAT) for read in (x.load, scales))
        return _quantized(s.cast(s.exact_div(a, b), precision), zeros(index), cx.dtype)

    return cx.pointwise(element, x.shape)


@lowers("DequantizeLinear")
def dequantize(cx: Context, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    scales, zeros = _parameter(cx, x, scale), _parameter(cx, x, zero)

    def element(index: Index) -> Scalar:
        steps = s.cast(x.load(index), FLOAT)
        steps = s.sub(steps, s.cast(zeros(index), FLOAT)) if zero else steps
        return s.cast(s.mul(steps, s.cast(scales(index), FLOAT)), cx.dtype)

    return cx.pointwise(element, x.shape)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(cx: Context, x: Tensor) -> list[Tensor]:
    byte, origin = ir.DataType.UINT8, (0,) * len(x.shape)
    least, most = (
        over(cx, k, x.load, x.shape, range(len(x.shape)))(origin) for k in ("min", "max")
    )
    least = s.minimum(least, 0)
    spread = s.sub(s.maximum(most, 0), least)
    scale = s.select(s.eq(spread, 0), 1, s.exact_div(spread, 255))
    zero = _quantized(s.exact_div(s.neg(least), scale), Const(FLOAT, 0), byte)
    y = cx.pointwise(lambda i: _quantized(s.exact_div(x.load(i), scale), zero, byte), x.shape)
    return [y, cx.define((), scale), cx.define((), zero)]


def _requantized(cx: Context, total: Scalar, scales: list[Scalar], *result: Tensor) -> Scalar:
    scale, zero = map(cx.scalar, result)
    a, b, y = (s.cast(value, FLOAT) for value in (*scales, scale))
    return _quantized(s.mul(s.cast(total, FLOAT), s.exact_div(s.mul(a, b), y)), zero, zero.dtype)


@lowers("QLinearMatMul")
def quantized_matmul(cx: Context, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, *result = operands
    if min(len(a.shape), len(b.shape)) < 2:
        raise NoLowering("an operand is a vector")
    total = matmul(cx, a, b, a_zero, b_zero)
    scales = per_row(cx, a_scale, cx.shape), cx.broadcast(b_scale)
    return cx.pointwise(lambda i: _requantized(cx, total.load(i), [x(i) for x in scales], *result))


@lowers("QLinearConv")
def quantized_conv(cx: Context, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, *result = operands[:8]
    total = convolve(cx, x, w, x_zero, w_zero)
    w_scales, *biases = (per_channel(cx, v, w.shape[0]) for v in (w_scale, *operands[8:]) if v)

    def element(index: Index) -> Scalar:
        value = s.add(total.load(index), biases[0](index[1])) if biases else total.load(index)
        return _requantized(cx, value, [cx.scalar(x_scale), w_scales(index[1])], *result)

    return cx.pointwise(element, total.shape)
