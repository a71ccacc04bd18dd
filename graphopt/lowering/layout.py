"""Chooses which axis of each stored tensor and each weight lies fastest in memory.

A product wants its operands contiguous along the axis that it sums. For a convolution that is the
channel axis, so the rule gives NHWC activations and OHWI weights, and the kernels in between pass
the layout on. Inputs, outputs and what the host reads keep their own order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from graphopt.lowering.access import axis_moved, stride, typical
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.indexing import Var
from graphopt.lowering.loop_ir import Load, Tensor, Window, loads_of, loops_of, walk


def choose_layouts(
    groups: Sequence[Group],
    tensors: Mapping[int, Tensor],
    weights: Collection[int],
    fixed: Collection[int],
) -> dict[int, Tensor]:
    chosen = dict(tensors)
    readers: dict[int, list[Group]] = defaultdict(list)
    for group in groups:
        for tensor in group.reads:
            readers[tensor].append(group)
    summed = {load.tensor: axis for group in groups[::-1] for load, axis in _summed_axes(group)}

    def settle(tensor: int, axis: int | None) -> None:
        if tensor not in fixed and axis is not None:
            chosen[tensor] = _with_fastest(tensors[tensor], axis)

    for weight in weights:
        if all(group.kind == "dot" for group in readers[weight]):  # A table's rows stay whole.
            settle(weight, summed.get(weight))
    for group in groups:
        natural = _natural_var(group, chosen)
        for store in (store for store in group.stores if not store.scatter):
            own = axis_moved(store.index, natural) if natural else None
            settle(store.tensor, summed.get(store.tensor, own))
        windows = [part for part in walk(*group.scalars) if isinstance(part, Window)]
        for load in loads_of(*windows) if natural else ():
            if natural and load.tensor in weights and len(readers[load.tensor]) == 1:
                settle(load.tensor, axis_moved(load.index, natural))
    return chosen


def largest_load(group: Group, tensors: Mapping[int, Tensor]) -> Load | None:
    """The load that moves the most data, which the order of the loops should suit."""

    def weight(load: Load) -> tuple[int, int]:
        running = [var for var in load.free if var in group.outer + group.inner]
        return len(running), typical(tensors[load.tensor].size)

    return max(group.loads, key=weight, default=None)


def _summed_axes(group: Group) -> Iterator[tuple[Load, int]]:
    for dot in loops_of(*group.scalars) if group.kind == "dot" else ():
        for operand, var in zip(dot.args, dot.over):
            for load in loads_of(operand):
                if (axis := axis_moved(load.index, var)) is not None:
                    yield load, axis


def _natural_var(group: Group, tensors: Mapping[int, Tensor]) -> Var | None:
    """The variable that would run fastest if nothing that reads the results had a wish."""
    if group.kind not in ("pointwise", "reduction"):
        return group.outer[-1]
    load = largest_load(group, tensors)
    offset = 0 if load is None else tensors[load.tensor].offset(load.index)
    return next((var for var in group.outer + group.inner if stride(offset, var) == 1), None)


def _with_fastest(tensor: Tensor, axis: int) -> Tensor:
    if all(size == 1 for size in tensor.shape[axis + 1 :]):
        return tensor
    others = (other for other in range(len(tensor.shape)) if other != axis)
    return replace(tensor, layout=(*others, axis))
