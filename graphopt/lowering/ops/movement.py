"""Operators that only choose which element to read. Fused into their readers, they cost no copy."""

from __future__ import annotations

from itertools import accumulate

from graphopt.ir import forms
from graphopt.ir.dims import modulo, select
from graphopt.ir.facts import RESHAPES
from graphopt.ir.forms import normalize_axis
from graphopt.ir.polynomial import Dim, product, total
from graphopt.lowering import scalars as s
from graphopt.lowering.context import Context, NoLowering, known, lowers
from graphopt.lowering.indexing import Index
from graphopt.lowering.loop_ir import BOOL, Const, Scalar, Tensor, indirect, position

_MOST_OPERANDS = 64
_LONGEST_STEP = 1 << 24


@lowers(*RESHAPES, "Identity")
def reshape(cx: Context, x: Tensor, *_: Tensor | None) -> Tensor:
    return cx.reshape(x)


@lowers("Transpose")
def transpose(cx: Context, x: Tensor) -> Tensor:
    perm = known(forms.permutation(cx.facts, cx.node), "the permutation")
    return cx.pointwise(
        lambda index: x.load([index[perm.index(axis)] for axis in range(len(perm))])
    )


@lowers("Expand")
def expand(cx: Context, x: Tensor, _: Tensor) -> Tensor:
    cx.stretch(known(cx.facts.dims(cx.node.inputs[1]), "the shape"), cx.shape)
    return cx.pointwise(cx.broadcast(x))


@lowers("Tile")
def tile(cx: Context, x: Tensor, _: Tensor) -> Tensor:
    return cx.pointwise(lambda index: x.load(list(map(modulo, index, x.shape))))


@lowers("ConstantOfShape")
def constant_of_shape(cx: Context, _: Tensor) -> Tensor:
    number = known(cx.facts.fill(cx.node.outputs[0]), "the value").item()
    return cx.pointwise(lambda _: Const(cx.dtype, number))


@lowers("Range")
def arange(cx: Context, start: Tensor, _: Tensor, step: Tensor) -> Tensor:
    first, stride = (cx.reshape(bound, ()).load(()) for bound in (start, step))
    return cx.pointwise(lambda i: s.add(s.mul(position(i[0], cx.dtype), stride), first))


@lowers("Slice")
def slice_(cx: Context, x: Tensor, *_: Tensor | None) -> Tensor:
    spans = known(forms.slice_spans(cx.facts, cx.node), "a bound")
    if any(abs(span.step) > _LONGEST_STEP for span in spans.values()):
        raise NoLowering("a step is too long")

    def element(index: Index) -> Scalar:
        return x.load(
            [spans[a].start + i * spans[a].step if a in spans else i for a, i in enumerate(index)]
        )

    return cx.pointwise(element)


@lowers("Split")
def split(cx: Context, x: Tensor, *_: Tensor | None) -> list[Tensor]:
    axis = normalize_axis(cx.attr("axis", 0), len(x.shape))
    sizes = known(forms.split_sizes(cx.facts, cx.node), "a size")
    cx.require_equal(total(sizes), x.shape[axis], "the pieces' total and the axis")

    def piece(start: Dim, size: Dim) -> Tensor:
        shape = _replaced(x.shape, axis, size)
        return cx.pointwise(lambda i: x.load(_replaced(i, axis, i[axis] + start)), shape)

    return list(map(piece, accumulate(sizes, initial=0), sizes))


@lowers("Concat")
def concat(cx: Context, *parts: Tensor) -> Tensor:
    if len(parts) > _MOST_OPERANDS:
        raise NoLowering(f"it has more than {_MOST_OPERANDS} operands")
    axis = normalize_axis(cx.attr("axis"), len(cx.shape))
    for part in parts:
        for size, full in zip(_replaced(part.shape, axis, cx.shape[axis]), cx.shape):
            cx.require_equal(size, full, "the operands' other sizes")
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def element(index: Index) -> Scalar:
        result: Scalar | None = None
        for part, start, end in zip(parts, starts, starts[1:]):
            inside = index[axis] - start
            value = part.load(_replaced(index, axis, inside), (inside, end - 1 - index[axis]))
            result = value if result is None else s.select(position(inside, BOOL), value, result)
        return known(result, "an operand")

    return cx.pointwise(element)


@lowers("Pad")
def pad(cx: Context, x: Tensor, *_: Tensor | None) -> Tensor:
    amounts = known(forms.pad_amounts(cx.facts, cx.node), "the padding")
    fill = forms.pad_fill(cx.facts, cx.node)
    if fill is None:
        raise NoLowering("it does not fill with a constant")

    def element(index: Index) -> Scalar:
        source = [at - known(before, "the padding") for at, (before, _) in zip(index, amounts)]
        inside = [*source, *(size - 1 - at for at, size in zip(source, x.shape))]
        value = x.load(source, inside)
        for condition in inside:
            value = s.select(position(condition, BOOL), value, fill)
        return value

    return cx.pointwise(element)


@lowers("Trilu")
def triangle(cx: Context, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    def element(index: Index) -> Scalar:
        distance = position(index[-1] - index[-2])
        limit = 0 if diagonal is None else cx.reshape(diagonal, ()).load(())
        kept = s.le(limit, distance) if cx.attr("upper", 1) else s.le(distance, limit)
        return s.select(kept, x.load(index), 0)

    return cx.pointwise(element)


@lowers("Gather")
def gather(cx: Context, x: Tensor, picks: Tensor) -> Tensor:
    axis = normalize_axis(cx.attr("axis", 0), len(x.shape))
    end = axis + len(picks.shape)
    _require_table(cx, x.shape[axis])

    def element(index: Index) -> Scalar:
        row = indirect(picks.load(index[axis:end]), x.shape[axis])
        return x.load((*index[:axis], row, *index[end:]))

    return cx.pointwise(element)


@lowers("GatherElements")
def gather_elements(cx: Context, x: Tensor, picks: Tensor) -> Tensor:
    axis = normalize_axis(cx.attr("axis", 0), len(x.shape))
    if len(picks.shape) != len(x.shape):
        raise NoLowering("the data and the indices differ in rank")
    _require_table(cx, x.shape[axis])
    for size, most in zip(_replaced(picks.shape, axis, 0), x.shape):
        cx.require(select(most - size, 0, 1), f"size {size} of the indices must not exceed {most}")
    return cx.pointwise(
        lambda i: x.load(_replaced(i, axis, indirect(picks.load(i), x.shape[axis])))
    )


@lowers("GatherND")
def gather_nd(cx: Context, x: Tensor, picks: Tensor) -> Tensor:
    batch, depth, leading = cx.attr("batch_dims", 0), picks.shape[-1], len(picks.shape) - 1
    if not isinstance(depth, int) or batch > leading or batch + depth > len(x.shape):
        raise NoLowering("the indices do not suit the data")
    tables = x.shape[batch : batch + depth]
    _require_table(cx, product(tables))
    for size, other in zip(x.shape[:batch], picks.shape):
        cx.require_equal(size, other, "the batch sizes")

    def element(index: Index) -> Scalar:
        chosen = [indirect(picks.load((*index[:leading], n)), t) for n, t in enumerate(tables)]
        return x.load((*index[:batch], *chosen, *index[leading:]))

    return cx.pointwise(element)


def _require_table(cx: Context, size: Dim) -> None:
    cx.require(select(size - 1, 0, product(cx.shape)), "nothing can be gathered from an empty axis")


def _replaced(index: Index, axis: int, value: Dim) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])
