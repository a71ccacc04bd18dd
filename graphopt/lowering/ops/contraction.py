"""The sum of products that matrix multiplications and convolutions all come down to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.ir.dims import Shape
from graphopt.ir.polynomial import Dim, product
from graphopt.lowering import scalars as s
from graphopt.lowering.context import Context, window
from graphopt.lowering.indexing import Index, Var, flatten, unflatten
from graphopt.lowering.loop_ir import FLOAT, HALVES, INT32, ONES, Const, Loop, Scalar, position

INT8, UINT8 = ir.DataType.INT8, ir.DataType.UINT8
Result = Callable[[Index, Index, Index], Scalar]
"""An element, by batch, row and column."""


@dataclass(frozen=True)
class Factor:
    dtype: ir.DataType
    free: Shape
    """The axes that the result has from this side alone: its rows, or its columns."""
    element: Callable[[Index, Index, Index], Scalar]
    """By batch, free axes and summed axes."""
    zero: Callable[[Index, Index], Scalar] | None = None
    """A quantized operand's zero point, by batch and free axes."""


def contract(
    cx: Context,
    batch: Shape,
    summed: Shape,
    left: Factor,
    right: Factor,
    *,
    by_lane: bool = False,
    rows_first: bool = False,
) -> Result:
    """On matrix instructions where the type has them, unless `by_lane`. Bytes give int32."""
    quantized = {left.dtype, right.dtype} <= {INT8, UINT8}
    if by_lane or not (quantized or left.dtype in (FLOAT, *HALVES)):
        return lambda b, m, n: window(
            "sum", summed, lambda k: s.mul(_widened(left, b, m, k), _widened(right, b, n, k))
        )
    shapes = {"batch": batch, "m": left.free, "n": right.free}
    axes = {name: Var(name, product(shape)) for name, shape in shapes.items()}
    b, m, n = (unflatten(axes[name].index, shape) for name, shape in shapes.items())
    # The left operand's tile has k along its columns, and the right one's along its rows.
    over = Var("k_left", product(summed)), Var("k_right", product(summed))
    operands = [
        factor.element(b, free, unflatten(k.index, summed))
        for factor, free, k in zip((left, right), (m, n), over)
    ]
    if quantized:
        body = _quantized_dot(over, operands, [_signed_zero(left, b, m), _signed_zero(right, b, n)])
    else:
        body = Loop(left.dtype, "dot", over, tuple(operands))
    order = ("m", "batch", "n") if rows_first else tuple(shapes)
    result = cx.define([axes[name] for name in order], body)

    def element(*index: Index) -> Scalar:
        places: dict[str, Dim] = dict(zip(shapes, map(flatten, index, shapes.values())))
        return result.load([places[name] for name in order])

    return element


def _widened(factor: Factor, batch: Index, free: Index, k: Index) -> Scalar:
    value = factor.element(batch, free, k)
    if factor.dtype not in (INT8, UINT8):
        return value
    value = s.cast(value, INT32)
    return s.sub(value, s.cast(factor.zero(batch, free), INT32)) if factor.zero else value


def _signed_zero(factor: Factor, batch: Index, free: Index) -> Scalar | None:
    """Of the operand once it is shifted into int8; None if that is sure to be 0."""
    zero = factor.zero(batch, free) if factor.zero else Const(INT32, 0)
    shift = 128 * (factor.dtype == UINT8)
    if isinstance(zero, Const):
        return None if zero.value == shift else Const(INT32, zero.value - shift)
    return s.sub(s.cast(zero, INT32), shift) if shift else s.cast(zero, INT32)


def _quantized_dot(
    over: tuple[Var, Var], operands: list[Scalar], zeros: list[Scalar | None]
) -> Scalar:
    """Σ(a - p)(b - q) = Σab - qΣa - p(Σb - Kq), so the matrix instruction sees plain int8."""
    a, b = (s.bitcast(s.xor(x, 128), INT8) if x.dtype == UINT8 else x for x in operands)
    p, q = zeros
    total: Scalar = Loop(INT32, "dot", over, (a, b))
    if q is not None:
        total = s.sub(total, s.mul(q, Loop(INT32, "dot", over, (a, ONES))))
    if p is not None:
        sums: Scalar = Loop(INT32, "dot", over, (ONES, b))
        sums = sums if q is None else s.sub(sums, s.mul(q, position(over[0].extent, INT32)))
        total = s.sub(total, s.mul(p, sums))
    return total
