"""Operators that combine a small neighbourhood of each element."""

from __future__ import annotations

from functools import reduce

from graphopt.ir.symbolic.dims import Shape, ceildiv, floordiv, maximum, minimum
from graphopt.ir.symbolic.polynomial import Dim, product
from graphopt.lowering.frontend.context import Context, lowers, padded, window
from graphopt.lowering.frontend.ops.sweeps import Sweep, places, sweeps_of
from graphopt.lowering.loop_ir import scalars as s
from graphopt.lowering.loop_ir import special
from graphopt.lowering.loop_ir.expressions import Scalar, all_hold, indirect, limits, position
from graphopt.lowering.loop_ir.indexing import Index, flatten, replaced, unflatten
from graphopt.lowering.loop_ir.tensors import Tensor


class _Pool:
    def __init__(self, cx: Context, x: Tensor) -> None:
        self._x, self.kernel = x, tuple(cx.attr("kernel_shape"))
        self.sweeps = sweeps_of(cx, x.shape[2:], self.kernel)
        self.shape: Shape = (*x.shape[:2], *(sweep.outputs for sweep in self.sweeps))

    def tap(self, index: Index, taps: Index, fill: float = 0) -> Scalar:
        return padded(self._x, (*index[:2], *places(self.sweeps, index[2:], taps)), fill)


@lowers("MaxPool")
def max_pool(cx: Context, x: Tensor) -> list[Tensor]:
    pool, plane = _Pool(cx, x), x.shape[2:]
    lowest, _ = limits(x.dtype)
    largest = cx.pointwise(
        lambda i: window("max", pool.kernel, lambda taps: pool.tap(i, taps, lowest)), pool.shape
    )

    def first_largest(index: Index) -> Scalar:
        def candidate(taps: Index) -> Scalar:
            at, value = places(pool.sweeps, index[2:], taps), pool.tap(index, taps)
            inside = all_hold([*at, *(size - 1 - place for size, place in zip(plane, at))])
            found = s.and_(inside, s.or_(s.eq(value, largest.load(index)), s.is_nan(value)))
            return s.select(found, position(flatten(at, plane)), position(product(plane)))

        place = indirect(window("min", pool.kernel, candidate), product(plane))
        if cx.attr("storage_order", 0):
            place = flatten(unflatten(place, plane)[::-1], plane[::-1])
        return position(flatten(index[:2], x.shape[:2]) * product(plane) + place)

    return [largest, cx.pointwise(first_largest, pool.shape)] if cx.needs_output(1) else [largest]


@lowers("AveragePool")
def average_pool(cx: Context, x: Tensor) -> Tensor:
    """With `ceil_mode` a window may hang over the padding, and those taps never count."""
    pool, with_padding = _Pool(cx, x), bool(cx.attr("count_include_pad", 0))

    def element(index: Index) -> Scalar:
        counts = (_taps_inside(*axis, with_padding) for axis in zip(pool.sweeps, index[2:]))
        total = window("sum", pool.kernel, lambda taps: pool.tap(index, taps))
        return s.div(total, reduce(s.mul, (position(count, x.dtype) for count in counts)))

    return cx.pointwise(element, pool.shape)


def _taps_inside(sweep: Sweep, output: Dim, with_padding: bool) -> Dim:
    first, end = (-sweep.before, sweep.size + sweep.after) if with_padding else (0, sweep.size)
    start = sweep.place(output, 0)
    skipped = ceildiv(maximum(first - start, 0), sweep.dilation)
    return maximum(minimum(floordiv(end - 1 - start, sweep.dilation) + 1, sweep.taps) - skipped, 1)


@lowers("LpPool")
def lp_pool(cx: Context, x: Tensor) -> Tensor:
    pool, p = _Pool(cx, x), cx.attr("p", 2)

    def element(i: Index) -> Scalar:
        total = window("sum", pool.kernel, lambda k: special.raised(s.abs_(pool.tap(i, k)), p))
        return special.raised(total, 1 / p)

    return cx.pointwise(element, pool.shape)


@lowers("LRN")
def local_response_norm(cx: Context, x: Tensor) -> Tensor:
    size = cx.attr("size")

    def element(index: Index) -> Scalar:
        def square(tap: Index) -> Scalar:
            return s.square(padded(x, replaced(index, 1, index[1] + tap[0] - (size - 1) // 2), 0))

        energy = s.mul(window("sum", (size,), square), cx.attr("alpha", 1e-4) / size)
        damping = s.mul(s.log(s.add(energy, cx.attr("bias", 1.0))), -cx.attr("beta", 0.75))
        return s.mul(x.load(index), s.exp(damping))

    return cx.pointwise(element)
