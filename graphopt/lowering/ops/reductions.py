"""Reductions, and the softmaxes and norms that are built from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphopt.ir import forms
from graphopt.ir.dims import Shape, floordiv, maximum
from graphopt.ir.forms import normalize_axis
from graphopt.ir.infer.network import scales_per_group
from graphopt.ir.nodes import use_count
from graphopt.ir.polynomial import product
from graphopt.lowering import scalars as s
from graphopt.lowering.context import Context, Element, NoLowering, known, lowers
from graphopt.lowering.indexing import Index
from graphopt.lowering.loop_ir import BOOL, FLOAT, Scalar, Tensor, position


def _same(x: Scalar) -> Scalar:
    return x


def _square(x: Scalar) -> Scalar:
    return s.mul(x, x)


# What is done to each element, how they combine, and what is done to the result.
_REDUCTIONS: dict[str, tuple[Callable[[Scalar], Scalar], str, Callable[[Scalar], Scalar]]] = {
    "GlobalAveragePool": (_same, "mean", _same),
    "GlobalMaxPool": (_same, "max", _same),
    "ReduceL1": (s.abs_, "sum", _same),
    "ReduceL2": (_square, "sum", s.sqrt),
    "ReduceLogSum": (_same, "sum", s.log),
    "ReduceMax": (_same, "max", _same),
    "ReduceMean": (_same, "mean", _same),
    "ReduceMin": (_same, "min", _same),
    "ReduceSum": (_same, "sum", _same),
    "ReduceSumSquare": (_square, "sum", _same),
}


def _over(cx: Context, kind: str, element: Element, shape: Shape, axes: Sequence[int]) -> Element:
    """The reduction, read at any index of the unreduced `shape`."""
    result = cx.broadcast(cx.reduce(kind.replace("mean", "sum"), element, shape, axes), shape)
    if kind != "mean":
        return result
    count = maximum(product(shape[axis] for axis in axes), 1)  # Runtimes give 0 for no elements.
    return lambda index: s.div(total := result(index), position(count, total.dtype))


@lowers(*_REDUCTIONS)
def reduction(cx: Context, x: Tensor, *_: Tensor | None) -> Tensor:
    op = cx.node.op_type
    before, kind, after = _REDUCTIONS[op]
    if x.dtype == BOOL or (
        not x.dtype.is_floating_point() and (kind == "mean" or after is not _same)
    ):
        raise NoLowering(f"it has no kernel for {x.dtype.name}")
    axes: Sequence[int] = range(2, len(x.shape))
    if op.startswith("Reduce"):
        axes = known(forms.reduced_axes(cx.facts, cx.node), "an axis")
    result = _over(cx, kind, lambda index: before(x.load(index)), x.shape, axes)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return cx.reshape(cx.pointwise(lambda index: after(result(index)), kept))


@lowers("Softmax", "LogSoftmax")
def softmax(cx: Context, x: Tensor) -> Tensor:
    axes = known(forms.softmax_axes(cx.facts, cx.node), "the axis")
    largest = _over(cx, "max", x.load, x.shape, axes)

    def shifted(index: Index) -> Scalar:
        return s.sub(x.load(index), largest(index))

    total = _over(cx, "sum", lambda index: s.exp(shifted(index)), x.shape, axes)
    if cx.node.op_type == "LogSoftmax":
        return cx.pointwise(lambda index: s.sub(shifted(index), s.log(total(index))))
    return cx.pointwise(lambda index: s.div(s.exp(shifted(index)), total(index)))


def _normalised(cx: Context, x: Tensor, axes: Sequence[int], *, center: bool = True) -> Element:
    """Statistics are taken in float32, in two passes, so that a large mean costs no precision."""
    if cx.attr("stash_type", FLOAT) != FLOAT:
        raise NoLowering("its statistics are not in float32")
    if any(map(use_count, cx.node.outputs[1:])):
        raise NoLowering("its statistics are outputs too")

    def wide(index: Index) -> Scalar:
        return s.cast(x.load(index), FLOAT)

    mean = _over(cx, "mean", wide, x.shape, axes) if center else None

    def centered(index: Index) -> Scalar:
        return wide(index) if mean is None else s.sub(wide(index), mean(index))

    variance = _over(cx, "mean", lambda index: _square(centered(index)), x.shape, axes)
    epsilon = cx.attr("epsilon", 1e-5)
    return lambda i: s.mul(centered(i), s.div(1, s.sqrt(s.add(variance(i), epsilon))))


def _affine(cx: Context, normal: Element, scale: Element, bias: Element | None) -> Tensor:
    def element(index: Index) -> Scalar:
        value = s.mul(s.cast(normal(index), cx.dtype), s.cast(scale(index), cx.dtype))
        return value if bias is None else s.add(value, s.cast(bias(index), cx.dtype))

    return cx.pointwise(element)


def _by_channel(cx: Context, vector: Tensor, channels_each: int = 1) -> Element:
    if len(vector.shape) != 1 or len(cx.shape) < 2:
        raise NoLowering("a parameter is not a vector over the channels")
    cx.require_equal(vector.shape[0] * channels_each, cx.shape[1], "the channel counts")
    return lambda index: vector.load([floordiv(index[1], channels_each)])


@lowers("LayerNormalization", "RMSNormalization")
def layer_norm(cx: Context, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = range(normalize_axis(cx.attr("axis", -1), len(x.shape)), len(x.shape))
    normal = _normalised(cx, x, axes, center=cx.node.op_type == "LayerNormalization")
    return _affine(cx, normal, cx.broadcast(scale), cx.broadcast(bias) if bias else None)


@lowers("InstanceNormalization")
def instance_norm(cx: Context, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    normal = _normalised(cx, x, range(2, len(x.shape)))
    return _affine(cx, normal, _by_channel(cx, scale), _by_channel(cx, bias))


@lowers("GroupNormalization")
def group_norm(cx: Context, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    batch, channels, *spatial = x.shape
    groups = cx.attr("num_groups")
    if not isinstance(channels, int) or not channels:
        raise NoLowering("the number of channels is dynamic")
    each = channels // groups
    grouped = cx.reshape(x, (batch, groups, each, *spatial))
    normal = cx.pointwise(_normalised(cx, grouped, range(2, len(x.shape) + 1)), grouped.shape)
    shared = each if scales_per_group(cx.facts, cx.node) else 1
    parameters = (_by_channel(cx, vector, shared) for vector in (scale, bias))
    return _affine(cx, cx.reshape(normal, x.shape).load, *parameters)


@lowers("BatchNormalization")
def batch_norm(cx: Context, x: Tensor, *parameters: Tensor) -> Tensor:
    if cx.attr("training_mode", 0) or len(cx.node.outputs) > 1:
        raise NoLowering("it is in training mode")
    scale, bias, mean, variance = (_by_channel(cx, vector) for vector in parameters)

    def normal(index: Index) -> Scalar:
        value, center, spread = (s.cast(read(index), FLOAT) for read in (x.load, mean, variance))
        return s.div(s.sub(value, center), s.sqrt(s.add(spread, cx.attr("epsilon", 1e-5))))

    return _affine(cx, normal, scale, bias)
