"""Resampling."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from itertools import repeat
from typing import NamedTuple

import numpy as np

from graphopt.ir.analysis import forms
from graphopt.ir.analysis.facts import all_ints
from graphopt.ir.dtypes import FLOAT, INT64
from graphopt.ir.symbolic.dims import (
    Shape,
    at_most,
    ceildiv,
    float_scaled,
    floordiv,
    maximum,
    minimum,
    modulo,
    select,
)
from graphopt.ir.symbolic.polynomial import Dim, divide_exactly, symbols_of, total
from graphopt.lowering.frontend.context import Context, NoLowering, known, lowers, window
from graphopt.lowering.loop_ir import scalars as s
from graphopt.lowering.loop_ir.expressions import Scalar, all_hold, indirect, position
from graphopt.lowering.loop_ir.indexing import Index, indices, variables
from graphopt.lowering.loop_ir.tensors import Tensor

_SIMPLEST_DENOMINATOR = 1000
_LARGEST_SCALE = 1 << 24
_RADII = {"linear": 1, "cubic": 2}


class _Axis(NamedTuple):
    old: Dim
    new: Dim
    scale: tuple[Dim, Dim]
    """The scale is a fraction."""
    coordinates: str

    def source(self, at: Dim) -> tuple[Dim, Dim]:
        """Returns where output `at` lies in the input, as a fraction.

        In integers, Triton can see that neighbouring channels share a pixel, and loads them as one.
        """
        up, down = self.scale
        centred = (2 * at + 1) * down
        match self.coordinates:
            case "asymmetric":
                return at * down, up
            case "align_corners":
                return at * (self.old - 1), maximum(self.new - 1, 1)
            case "half_pixel":
                return centred - up, 2 * up
            case "pytorch_half_pixel":
                return (centred - up) * select(self.new - 2, 1, 0), 2 * up
            case "half_pixel_symmetric":
                return centred - self.new * down + (self.old - 1) * up, 2 * up
            case "tf_half_pixel_for_nn":
                return centred, 2 * up
        raise NoLowering("there is no kernel for its coordinate transformation")

    def clamped(self, place: Dim) -> Dim:
        return minimum(maximum(place, 0), self.old - 1)


@lowers("Resize", "Upsample")
def resize(cx: Context, x: Tensor, *_: Tensor | None) -> Tensor:
    shape = _resized(cx, x)
    axes, mode = _changed_axes(cx, x, shape), cx.attr("mode", "nearest")
    for axis in axes.values():
        cx.require(select(axis.old - 1, 0, axis.new), "an empty axis cannot be enlarged")
    running = variables("i", shape)
    index = indices(running)
    if mode == "nearest":
        body = x.load([_nearest(cx, axes[n], i) if n in axes else i for n, i in enumerate(index)])
    elif mode in _RADII and x.dtype.is_floating_point():
        body = _filtered(cx, x, axes, index)
    else:
        raise NoLowering("it interpolates integers, or in an unknown mode")
    reach = total(4 * (a.new + a.old + 8) * (total(a.scale) + _corners(a)) for a in axes.values())
    return cx.define(running, body, reach=reach)


def _corners(axis: _Axis) -> Dim:
    return axis.old if axis.coordinates == "align_corners" else 0


def _resized(cx: Context, x: Tensor) -> Shape:
    """Inference leaves a size open where rounding decides it. ONNX Runtime rounds in float32."""
    inputs, scales = forms.resize_inputs(cx.facts, cx.node), forms.resize_scales(cx.facts, cx.node)
    if inputs.sizes is not None or not scales or not all(0 < x < _LARGEST_SCALE for x in scales):
        return cx.shape
    shape = list(known(cx.facts.shape(cx.node.outputs[0]), "the output's rank"))
    for axis, scale in zip(forms.resize_axes(cx.node, len(x.shape)), scales):
        if not symbols_of(shape[axis]) <= symbols_of(x.shape[axis]):
            shape[axis] = float_scaled(x.shape[axis], *scale.as_integer_ratio())
    return tuple(shape)


def _changed_axes(cx: Context, x: Tensor, resized: Shape) -> dict[int, _Axis]:
    inputs, axes = forms.resize_inputs(cx.facts, cx.node), forms.resize_axes(cx.node, len(x.shape))
    old, new = ([shape[axis] for axis in axes] for shape in (x.shape, resized))
    policy = cx.attr("keep_aspect_ratio_policy", "stretch")
    scales: list[tuple[Dim, Dim]]
    if inputs.sizes is None:
        given = known(forms.resize_scales(cx.facts, cx.node), "a scale")
        scales = [_as_fraction(scale).as_integer_ratio() for scale in given]
    elif policy == "stretch":
        scales = [
            (n, o) if (q := divide_exactly(n, o)) is None else (q, 1) for n, o in zip(new, old)
        ]
    else:
        asked, sizes = known(cx.facts.ints(inputs.sizes), "a size"), all_ints(tuple(old))
        ratios = map(Fraction, asked, known(sizes, "a size"))
        scales = [(min if policy == "not_larger" else max)(ratios).as_integer_ratio()] * len(axes)
    found = dict(zip(axes, map(_Axis, old, new, scales, repeat(inputs.coordinates))))
    if inputs.coordinates in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        return found  # These move even an axis whose scale is 1.
    return {number: axis for number, axis in found.items() if axis.scale != (1, 1)}


def _as_fraction(scale: float) -> Fraction:
    """Returns the simplest that rounds to the same float32."""
    simple = Fraction(scale).limit_denominator(_SIMPLEST_DENOMINATOR)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _nearest(cx: Context, axis: _Axis, at: Dim) -> Dim:
    mode, (up, down) = cx.attr("nearest_mode", "round_prefer_floor"), axis.scale
    if cx.facts.opset < 11:
        if not at_most(down, up):
            raise NoLowering("runtimes differ on how this opset shrinks")
        mode = "floor"
    halves = {"floor": 0, "ceil": 0, "round_prefer_floor": -1, "round_prefer_ceil": 1}
    if mode not in halves:
        raise NoLowering("its nearest_mode is unknown")
    downwards, (place, unit) = mode in ("floor", "round_prefer_ceil"), axis.source(at)
    exact_in_floats = isinstance(down, int) and not down & (down - 1)
    if exact_in_floats or axis.coordinates in ("align_corners", "half_pixel_symmetric"):
        rounded = (floordiv if downwards else ceildiv)(2 * place + halves[mode] * unit, 2 * unit)
        return axis.clamped(rounded)
    # Which side of a tie an output falls on depends on float32's rounding, so that is kept.
    start = s.add(position(at, FLOAT), 0.5 * (axis.coordinates != "asymmetric"))
    near = s.div(start, s.div(position(up, FLOAT), position(down, FLOAT)))
    near = s.sub(near, 0.5 * axis.coordinates.endswith("half_pixel"))
    if axis.coordinates == "pytorch_half_pixel":
        near = s.select(all_hold([axis.new - 2]), near, 0)
    whole = (s.floor if downwards else s.ceil)(s.add(near, halves[mode] / 2))
    return indirect(s.minimum(s.cast(s.maximum(whole, 0), INT64), position(axis.old - 1)), axis.old)


class _Filter(NamedTuple):
    taps: int
    place: Callable[[Dim], Dim]
    weight: Callable[[Dim], Scalar]


def _filtered(cx: Context, x: Tensor, axes: dict[int, _Axis], index: Index) -> Scalar:
    filters = {number: _filter(cx, axis, index[number]) for number, axis in axes.items()}

    def term(taps: Index) -> Scalar:
        tap = dict(zip(filters, taps))
        at = [filters[n].place(tap[n]) if n in tap else i for n, i in enumerate(index)]
        weights = [filters[n].weight(tap[n]) for n in tap]
        return s.product(reduce(s.mul, weights), x.load(at)) if weights else x.load(at)

    result = window("sum", tuple(each.taps for each in filters.values()), term)
    if cx.attr("antialias", 0) or cx.attr("exclude_outside", 0):
        for taps, _, weight in filters.values():
            result = s.div(result, window("sum", (taps,), lambda tap: weight(tap[0])))  # noqa: B023
    return result


def _filter(cx: Context, axis: _Axis, at: Dim) -> _Filter:
    mode, narrowing = cx.attr("mode"), 1.0
    if cx.attr("antialias", 0):
        up, down = known(all_ints(axis.scale), "the scale")
        narrowing = min(up / down, 1.0) if up and down else 1.0
    radius, (place, unit) = math.ceil(_RADII[mode] / narrowing), axis.source(at)
    # One whole unit more keeps the division's operand from being negative.
    spare = math.ceil(1 / narrowing) if axis.coordinates == "half_pixel_symmetric" else 1
    first = floordiv(place + spare * unit, unit) - spare + 1 - radius
    fraction = s.div(*(position(x, cx.dtype) for x in (modulo(place + spare * unit, unit), unit)))

    def weight(tap: Dim) -> Scalar:
        distance = s.scaled(
            s.abs_(s.sub(position(tap + 1 - radius, cx.dtype), fraction)), narrowing
        )
        value = s.maximum(s.sub(1, distance), 0)
        if mode == "cubic":
            value = cubic(distance, cx.attr("cubic_coeff_a", -0.75))
        inside = [first + tap, axis.old - 1 - first - tap] if cx.attr("exclude_outside", 0) else []
        return s.select(all_hold(inside), value, 0)

    return _Filter(2 * radius, lambda tap: axis.clamped(first + tap), weight)


def cubic(distance: Scalar, a: float = -0.75) -> Scalar:
    """Returns a pixel's weight in Keys's cubic convolution."""
    near = s.add(s.mul(s.sub(s.mul(distance, a + 2), a + 3), s.square(distance)), 1)
    far = s.mul(s.mul(s.sub(distance, 1), s.square(s.sub(distance, 2))), a)
    return s.select(s.le(distance, 1), near, s.select(s.lt(distance, 2), far, 0))
