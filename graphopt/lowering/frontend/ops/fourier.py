"""Fourier transforms, as products with the waves, which matrix instructions do in one launch.

The work grows with the square of the length. That suits the frames of audio, and any length.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from graphopt.ir.analysis.forms import normalize_axis
from graphopt.ir.dtypes import DOUBLE, FLOAT
from graphopt.ir.nodes import optional
from graphopt.ir.symbolic.dims import Shape, floordiv, maximum, minimum, modulo
from graphopt.ir.symbolic.polynomial import Dim
from graphopt.lowering.frontend.context import Context, NoLowering, chosen, known, lowers
from graphopt.lowering.frontend.ops.contraction import Factor, contract
from graphopt.lowering.loop_ir import scalars as s
from graphopt.lowering.loop_ir.expressions import Scalar, all_hold, position
from graphopt.lowering.loop_ir.indexing import Index, replaced
from graphopt.lowering.loop_ir.tensors import Tensor

_Read = Callable[[Index, Index], Scalar]
"""It takes the other axes, and then a place along the transform's axis and the complex part."""


@lowers("DFT")
def dft(cx: Context, x: Tensor, *_: Tensor | None) -> Tensor:
    given = cx.attr("axis", 1) if cx.facts.opset < 20 else _parameter(cx, 2, -2)
    axis = normalize_axis(
        known(given if isinstance(given, int) else None, "the axis"), len(x.shape)
    )
    if axis == len(x.shape) - 1:
        raise NoLowering("its axis is that of the complex parts")
    size, is_inverse, is_half = x.shape[axis], cx.attr("inverse", 0), cx.attr("onesided", 0)
    length = _parameter(cx, 1, 2 * (size - 1) if is_inverse and is_half else size)
    bins = floordiv(length, 2) + 1 if is_half else length
    terms, results = minimum(size, length), (bins, 2)
    if is_inverse and is_half:
        terms, results = minimum(size, bins), (length, 1)

    def sample(rest: Index, at: Index) -> Scalar:
        value = x.load((*rest[:axis], at[0], *rest[axis:], at[1]))
        if not (is_inverse and is_half):
            return value
        # Each bin but the first and the middle one stands for its mirror image too.
        return s.select(all_hold([at[0] - 1, length - 2 * at[0] - 1]), s.add(value, value), value)

    others = x.shape[:axis] + x.shape[axis + 1 : -1]
    read = _transform(cx, x, sample, others, terms, results, length)
    return cx.pointwise(
        lambda i: read(i[:axis] + i[axis + 1 : -1], (i[axis], i[-1])),
        (*replaced(x.shape[:-1], axis, results[0]), results[1]),
    )


@lowers("STFT")
def stft(cx: Context, x: Tensor, _: Tensor, taper: Tensor | None = None, *__: object) -> Tensor:
    if len(x.shape) not in (2, 3) or (taper and len(taper.shape) != 1):
        raise NoLowering("its signal or its window has the wrong rank")
    signal = cx.reshape(x, (*x.shape, 1)) if len(x.shape) == 2 else x
    batch, total = signal.shape[:2]
    step, length = _parameter(cx, 1, 1), _parameter(cx, 3, taper.shape[0] if taper else total)
    weights = taper and cx.exactly(taper, (length,))
    cx.require(minimum(step - 1, 0), f"the step, {step}, must be positive")
    cx.require(minimum(total - length, 0), f"the signal, {total}, must hold a frame of {length}")

    def sample(rest: Index, at: Index) -> Scalar:
        value = signal.load((rest[0], rest[1] * step + at[0], at[1]))
        return s.mul(value, weights.load(at[:1])) if weights else value

    frames = batch, floordiv(total - length, maximum(step, 1)) + 1
    results = floordiv(length, 2) + 1 if cx.attr("onesided", 1) else length, 2
    read = _transform(cx, signal, sample, frames, length, results, length)
    return cx.pointwise(lambda i: read(i[:2], i[2:]), (*frames, *results))


def _parameter(cx: Context, place: int, default: Dim) -> Dim:
    value = optional(cx.node, place)
    return known(cx.facts.dims(value) or None, "a length or an axis")[0] if value else default


def _transform(
    cx: Context, x: Tensor, sample: _Read, others: Shape, terms: Dim, results: Shape, length: Dim
) -> _Read:
    if (parts := x.shape[-1]) not in (1, 2):
        raise NoLowering("its last axis is not known to be real or complex")
    cx.require(minimum(length - 1, 0), f"the length, {length}, must be positive")
    wide, sign = DOUBLE if x.dtype == DOUBLE else FLOAT, 1 if cx.attr("inverse", 0) else -1

    def root(index: Index) -> Scalar:
        """A product of two complex numbers takes the terms -sin, cos and sin."""
        turns = s.div(position(index[1], DOUBLE), position(length, DOUBLE))
        angle = s.mul(turns, sign * 2 * math.pi)
        wave = chosen(index[0], [s.neg(s.sin(angle)), s.cos(angle), s.sin(angle)])
        return s.cast(s.div(wave, position(length, DOUBLE)) if sign > 0 else wave, wide)

    # An angle is reduced in integers, so the roots are as exact at the last bin as at the first.
    roots = cx.pointwise(root, (3, length), is_stored=True)
    waves = cx.pointwise(
        lambda i: roots.load((1 + i[1] - i[3], modulo(i[0] * i[2], maximum(length, 1)))),
        (*results, terms, parts),
    )
    left = Factor(wide, others, lambda _, rest, at: s.cast(sample(rest, at), wide))
    right = Factor(wide, results, lambda _, result, at: waves.load(result + at))
    total = contract(cx, (), (terms, parts), left, right)
    return lambda rest, at: s.cast(total((), rest, at), x.dtype)
