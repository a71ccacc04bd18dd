"""Gathers the checks of indices that come from data into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.ir.dims import ceildiv
from graphopt.ir.polynomial import total
from graphopt.lowering.indexing import Var
from graphopt.lowering.loop_ir import INT64, Local, Tensor
from graphopt.lowering.routines import BOUNDS, CHECKED_BY_A_PROGRAM, Part, Routine, Store
from graphopt.rocm.limits import MOST_ARGUMENTS

FINDINGS = ("part", "place", "value", "limit")
"""What a program stores about its first fault. The part is -1 if there is none."""
MOST_PARTS = MOST_ARGUMENTS // 5
"""Each takes a pointer, its count, its limit and its last program. One more is to spare."""


def checking(parts: Sequence[Part], first_id: int) -> tuple[Tensor, Tensor]:
    """The count of all faults, and each program's findings."""
    blocks = total(ceildiv(part.axes[0].extent, CHECKED_BY_A_PROGRAM) for part in parts)
    block, origin = Var("block", blocks), "the bounds check"
    stores = (
        Store(first_id, (0,), Local(INT64, "faults"), "add"),
        *(Store(first_id + 1, (block.index, n), Local(INT64, x)) for n, x in enumerate(FINDINGS)),
    )
    routine = Routine(BOUNDS, tuple(parts), stores)
    return (
        Tensor(first_id, INT64, (1,), origin),
        Tensor(first_id + 1, INT64, (blocks, len(FINDINGS)), origin, routine=routine),
    )
