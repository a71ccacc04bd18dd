"""Slicing, gathering and scattering."""

from __future__ import annotations

from typing import Literal, NamedTuple

from onnx_ir import Value

from graphopt.errors import GraphoptError, UnsupportedError
from graphopt.ir.analysis.facts import all_ints
from graphopt.ir.analysis.forms import INT64_MAX, normalize_axis
from graphopt.parsers.tensorflow.builder import GraphBuilder, Type, known
from graphopt.parsers.tensorflow.registry import converts
from graphopt.parsers.tensorflow.tensors import (
    INT32,
    TypeCode,
)

Policy = Literal["", "DEFAULT", "ERROR"]


@converts("Slice")
def slice_(b: GraphBuilder, x: Value, begin: Value, size: Value) -> Value:
    """A size of -1 takes the rest."""
    begin, size = b.cast(begin), b.cast(size)
    rest = b.Where(b.Less(size, 0), b.Shape(x), b.Add(begin, size))
    starts, sizes = b[begin].data, b[size].data
    if starts is None or sizes is None:
        return b.Slice(x, begin, rest)
    axes = [axis for axis, pair in enumerate(zip(starts, sizes)) if pair != (0, -1)]
    if (first := all_ints(starts)) and (counts := all_ints(sizes)):
        rest = b.constant([INT64_MAX if n < 0 else at + n for at, n in zip(first, counts)])
    return b.Slice(x, b.Gather(begin, axes), b.Gather(rest, axes), axes) if axes else x


class _Cut(NamedTuple):
    axis: int
    start: Value | int
    end: Value | int
    step: Value | int


@converts("StridedSlice")
def strided_slice(
    b: GraphBuilder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """Axes after an ellipsis count from the back, so the rank need not be known."""
    (count,) = known(b.static_shape(strides) or b.static_shape(begin), "the number of slices")
    if count > 64:
        raise GraphoptError(f"it has {count} slices")
    ellipsis = next((n for n in range(count) if ellipsis_mask >> n & 1), count)
    new = {n for n in range(count) if new_axis_mask >> n & 1} - {ellipsis}
    shrunk = {n for n in range(count) if shrink_axis_mask >> n & 1} - new - {ellipsis}

    def axis_of(entry: int, absent: set[int]) -> int:
        if entry < ellipsis:
            return len(set(range(entry)) - absent)
        return -len(set(range(entry, count)) - absent)

    def bound(vector: Value, entry: int) -> Value | int:
        number = (b[vector].data or [None] * count)[entry]
        return number if isinstance(number, int) else b.cast(b.element(vector, entry))

    cuts = []
    for n in sorted(set(range(count)) - new - shrunk - {ellipsis}):
        axis, step = axis_of(n, new), bound(strides, n)
        start = None if begin_mask >> n & 1 else bound(begin, n)
        stop = None if end_mask >> n & 1 else bound(end, n)
        if not isinstance(step, int):
            raise UnsupportedError("a stride is not known before the run")
        if step < 0 and start is not None and (not isinstance(start, int) or start < -1):
            # From before the front, TensorFlow takes nothing and ONNX the first element.
            x, step = b.Slice(x, [-1], [-INT64_MAX], [axis], [-1]), -step
            start, stop = (_mirrored(b, place) for place in (start, stop))
        if (start or 0, stop, step) != (0, None, 1):
            first, last = (0, INT64_MAX) if step > 0 else (-1, -INT64_MAX)
            cuts.append(
                _Cut(axis, first if start is None else start, last if stop is None else stop, step)
            )
    if cuts:
        axes, starts, ends, steps = (b.vector(*column) for column in zip(*cuts))
        x = b.Slice(x, starts, ends, axes, steps)
    for n in sorted(shrunk, key=lambda n: -abs(axis_of(n, new))):
        index = bound(begin, n)
        x = b.Gather(
            x, b.constant(index) if isinstance(index, int) else index, axis=axis_of(n, new)
        )
    return b.Unsqueeze(x, [axis_of(n, shrunk) for n in sorted(new)]) if new else x


@converts("TensorStridedSliceUpdate")
def update_slice(
    b: GraphBuilder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    updates: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    places = strided_slice(
        b,
        b.places_in(x),
        begin,
        end,
        strides,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
    updates = b.Reshape(b.Expand(updates, b.Shape(places)), [-1])
    return b.reshape(b.ScatterElements(b.Reshape(x, [-1]), b.vector(places), updates), b.Shape(x))


def _mirrored(b: GraphBuilder, place: Value | int | None) -> Value | int | None:
    return None if place is None else -1 - place if isinstance(place, int) else b.Sub(-1, place)


def as_indices(b: GraphBuilder, x: Value) -> Value:
    return x if b.dtype(x) == Type.INT32 else b.cast(x)


@converts("Gather", "GatherV2", "ResourceGather")
def gather(
    b: GraphBuilder, x: Value, picks: Value, axis: Value | None = None, *, batch_dims: int = 0
) -> Value:
    batch = batch_dims + b.rank_of(picks) if batch_dims < 0 else batch_dims
    along = batch if axis is None else b.number(axis, "the axis")
    if not batch:
        return b.Gather(x, as_indices(b, picks), axis=along)
    picks = b.Unsqueeze(b.cast(picks), [-1])
    if along == batch or (along := normalize_axis(along, b.rank_of(x))) == batch:
        return b.GatherND(x, picks, batch_dims=batch)
    # The gathered axis goes next to the batch axes, and what replaces it goes back.
    between, after = list(range(batch, along)), list(range(along + 1, b.rank_of(x)))
    found = b.GatherND(
        b.Transpose(x, perm=[*range(batch), along, *between, *after]), picks, batch_dims=batch
    )
    edge, rank = b.rank_of(picks) - 1, b.rank_of(found)
    moved = [*range(edge, edge + len(between)), *range(batch, edge)]
    return b.Transpose(found, perm=[*range(batch), *moved, *range(batch + len(moved), rank)])


@converts("GatherNd", "ResourceGatherNd")
def gather_nd(b: GraphBuilder, x: Value, picks: Value, *, bad_indices_policy: Policy = "") -> Value:
    return b.GatherND(x, b.cast(picks))


_REDUCTIONS = {"Update": "none", "Add": "add", "Sub": "add", "Max": "max", "Min": "min"}


@converts(*(f"TensorScatter{name}" for name in _REDUCTIONS))
def scatter_into(
    b: GraphBuilder,
    x: Value,
    picks: Value,
    updates: Value,
    *,
    op: str,
    bad_indices_policy: Policy = "",
) -> Value:
    updates = b.Neg(updates) if op == "TensorScatterSub" else updates
    how = _REDUCTIONS[op.removeprefix("TensorScatter")]
    return b.ScatterND(x, b.cast(picks), updates, reduction=how)


@converts("ScatterNd")
def scatter(
    b: GraphBuilder, picks: Value, updates: Value, shape: Value, *, bad_indices_policy: Policy = ""
) -> Value:
    """Updates at one index add up."""
    zeros = b.filled(0, b.type_of(updates), shape)
    return b.ScatterND(zeros, b.cast(picks), updates, reduction="add")


@converts("OneHot")
def one_hot(
    b: GraphBuilder, picks: Value, depth: Value, on: Value, off: Value, *, axis: int = -1
) -> Value:
    """A negative index is off throughout, where ONNX's operator counts from the back."""
    picks = as_indices(b, picks)
    classes = b.count_to(b.cast(depth, b.type_of(picks)))
    if axis != -1 and (following := b.rank_of(picks) - axis):
        classes = b.Unsqueeze(classes, range(1, following + 1))
    return b.choose(b.Equal(b.Unsqueeze(picks, [axis]), classes), on, off)


@converts("Where")
def true_places(b: GraphBuilder, test: Value) -> Value:
    return b.Transpose(b.NonZero(b.cast(test, Type.BOOL)), perm=[1, 0])


@converts("DynamicPartition")
def partition(b: GraphBuilder, x: Value, labels: Value, *, num_partitions: int) -> list[Value]:
    rows = b.reshape(x, b.Size(labels), b.Shape(x, start=b.rank_of(labels)))
    flat = b.vector(labels)
    return [
        b.Compress(rows, b.Equal(flat, label), axis=0)
        for label in range(min(num_partitions, 1 << 16))
    ]


@converts("DynamicStitch", "ParallelDynamicStitch")
def stitch(b: GraphBuilder, *inputs: Value) -> Value:
    """The last row with an index wins, which ScatterND does not promise."""
    picks, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    rows = [
        b.reshape(x, b.Size(at), b.Shape(x, start=b.rank_of(at))) for at, x in zip(picks, parts)
    ]
    places = b.vector(*picks)
    length = b.Add(b.ReduceMax(b.vector(places, -1)), 1)
    unset, order = b.filled(0, Type.INT64, length), b.count_to(b.Size(places))
    winners = b.ScatterElements(unset, places, order, reduction="max")
    return b.Gather(b.Concat(*rows, axis=0), winners)


@converts("Unique", "UniqueWithCounts")
def unique(b: GraphBuilder, x: Value, *, op: str, out_idx: TypeCode = INT32) -> list[Value]:
    dtype = b.type_of(x)
    values, _, *others = b.make(
        "Unique", [b.cast(x) if dtype.is_integer() else x], {"sorted": 0}, 4
    )
    counted = others[: 1 + (op == "UniqueWithCounts")]
    return [b.cast(values, dtype), *(b.cast(value, out_idx.onnx) for value in counted)]
