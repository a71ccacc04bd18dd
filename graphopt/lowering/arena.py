"""Places intermediates in one block of memory. Those that are never alive together share a slot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphopt.ir.dims import at_most, ceildiv
from graphopt.ir.polynomial import Dim
from graphopt.lowering.plan import Buffer, Step

_SLOT_ALIGNMENT = 256


def place_in_arena(buffers: Mapping[int, Buffer], steps: Sequence[Step]) -> Dim:
    """Set the offset of each buffer whose storage is the arena, and return the arena's size."""
    last_use = {
        buffer: time for time, step in enumerate(steps) for buffer in (*step.writes, *step.reads)
    }
    sizes: list[Dim] = []
    slot_of: dict[int, int] = {}
    free: list[int] = []
    for time, step in enumerate(steps):
        for buffer in step.writes:
            if buffers[buffer].storage == "arena":
                slot_of[buffer] = _take_slot(buffers[buffer].size, sizes, free)
        touched = dict.fromkeys((*step.reads, *step.writes))
        free += [slot_of[b] for b in touched if b in slot_of and last_use[b] == time]
    offsets: list[Dim] = [0]
    for size in sizes:
        offsets.append(offsets[-1] + ceildiv(size, _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT)
    for buffer, slot in slot_of.items():
        buffers[buffer].offset = offsets[slot]
    return offsets[-1]


def _take_slot(size: Dim, sizes: list[Dim], free: list[int]) -> int:
    """A free slot of this size, else a larger one, else one that can grow, else a new one."""
    choices = (
        [slot for slot in free if sizes[slot] == size]
        or [slot for slot in free if at_most(size, sizes[slot])]
        or [slot for slot in free if at_most(sizes[slot], size)]
    )
    if not choices:
        sizes.append(size)
        return len(sizes) - 1
    free.remove(slot := choices[0])
    if not at_most(size, sizes[slot]):
        sizes[slot] = size
    return slot
