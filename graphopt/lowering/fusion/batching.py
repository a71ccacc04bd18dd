"""Puts the bags of many tables into one launch, and a bounds check as early as it can be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.routines import BAG, BOUNDS
from graphopt.rocm.limits import MOST_ARGUMENTS

_MOST_BAGS = 64
_SIZES_OF_A_BAG = 4
"""Its counts of rows, of indices and of bags, and its last program."""


def batch_bags(groups: list[Group], round_of: Mapping[int, int]) -> list[Group]:
    """Each bag waits until all that no bag feeds is done, and then they go together."""
    bags_before: dict[int, int] = {}
    turns = {}
    for group in groups:
        depth = max((bags_before.get(n, 0) for n in group.reads | group.writes), default=0)
        turns[group] = round_of[group.stores[0].tensor], depth, group.kind == BAG
        bags_before |= dict.fromkeys(group.writes, depth + (group.kind == BAG))
    batched: list[Group] = []
    for (*_, are_bags), same in groupby(sorted(groups, key=turns.__getitem__), turns.get):  # type: ignore[misc]
        waiting = list(same)
        while are_bags and waiting:
            count = _bags_in_a_launch(waiting)
            batched.append(_together(waiting[:count]))
            del waiting[:count]
        batched += waiting
    return batched


def _bags_in_a_launch(bags: list[Group]) -> int:
    """How many of the first bags have room for their arguments in one kernel."""
    arguments = (len(bag.reads | bag.writes) + _SIZES_OF_A_BAG for bag in bags[:_MOST_BAGS])
    return max(sum(total <= MOST_ARGUMENTS for total in accumulate(arguments)), 1)


def _together(bags: list[Group]) -> Group:
    fields = ("stores", "fused", "notes", "parts")
    joined: dict[str, Any] = {
        name: tuple(x for bag in bags for x in getattr(bag, name)) for name in fields
    }
    return replace(bags[0], **joined)


def hoist_checks(groups: list[Group]) -> list[Group]:
    """The host waits for a check's verdict, which costs least while little is queued."""
    done: list[Group] = []
    for group in groups:
        place = len(done)
        while group.kind == BOUNDS and place and not done[place - 1].writes & group.reads:
            place -= 1
        done.insert(place, group)
    return done
