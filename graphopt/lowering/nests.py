"""Folds a group's many axes into the few that its kind of kernel tiles, in memory order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphopt.ir.polynomial import Dim, product
from graphopt.lowering.access import spread_over, stride, typical
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.fusion.profit import has_window
from graphopt.lowering.indexing import Var, extents
from graphopt.lowering.layout import largest_load
from graphopt.lowering.loop_ir import Tensor

_SMALLEST_TRANSPOSE = 16


def nest_of(group: Group, tensors: Mapping[int, Tensor]) -> Group:
    """A pointwise nest runs over x, and y if it transposes; a reduction over row and column."""
    if group.kind not in ("pointwise", "reduction"):
        return group
    load = largest_load(group, tensors)
    read = 0 if load is None else tensors[load.tensor].offset(load.index)
    store = max(group.stores, key=lambda store: typical(tensors[store.tensor].size))
    written = tensors[store.tensor].offset(store.index)
    if group.kind == "reduction":
        parts = {"row": _ordered(group.outer, read), "column": _ordered(group.inner, read)}
    elif store.scatter:
        parts = {"x": list(group.outer)}
    else:
        order = _ordered(group.outer, written)
        across = _transposed_var(group, order, read)
        parts = {"y": [across]} if across else {}
        parts["x"] = [var for var in order if var != across]
    axes = tuple(Var(name, product(extents(part))) for name, part in parts.items())
    bindings: dict[Var, Dim] = {}
    for axis, part in zip(axes, parts.values()):
        bindings |= spread_over(part, axis.index)
    stores = tuple(store.at(bindings) for store in group.stores)
    kept = 1 if group.inner else len(axes)
    return replace(group, outer=axes[:kept], inner=axes[kept:], stores=stores)


def _ordered(axes: Sequence[Var], offset: Dim) -> list[Var]:
    """The slowest first. Where `offset` says nothing about an axis, their own order stays."""
    strides = {var: stride(offset, var) for var in axes}
    return sorted(axes, key=lambda var: -strides[var]) if all(strides.values()) else list(axes)


def _transposed_var(group: Group, order: Sequence[Var], read: Dim) -> Var | None:
    """The axis along which the input is contiguous, if the output's is another.

    A square tile of the two makes both the loads and the stores wide.
    """
    if len(order) < 2 or stride(read, order[-1]) <= 1:
        return None
    if has_window(*group.scalars):
        return None
    found = (var for var in order[:-1] if stride(read, var) == 1)
    return next((var for var in found if typical(var.extent) >= _SMALLEST_TRANSPOSE), None)
