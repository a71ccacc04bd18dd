"""Decides what shares a kernel: first along the flow of data, then across it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from graphopt.lowering.fusion.batching import batch_bags, hoist_checks
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.fusion.horizontal import merge_groups
from graphopt.lowering.fusion.vertical import grow_groups
from graphopt.lowering.loop_ir import Tensor


def fuse(
    order: Sequence[Tensor], stored: Collection[int], round_of: Mapping[int, int]
) -> list[Group]:
    """Kernels in `order`, which is topological. `stored` tensors are needed in memory."""
    groups = batch_bags(grow_groups(order, stored), round_of)
    return hoist_checks(merge_groups(groups, stored, round_of))
