"""Tiles for routines. Their shapes leave little choice, so rules pick them and no model does."""

from __future__ import annotations

from collections.abc import Collection
from itertools import product

from graphopt.ir.polynomial import Dim
from graphopt.lowering.access import typical
from graphopt.lowering.routines import BAG, BOUNDS, CAUSAL
from graphopt.lowering.tuning.candidates import MATRIX_TILE, VECTOR_BYTES, Tiles, covering
from graphopt.lowering.tuning.choice import Choice
from graphopt.lowering.tuning.profile import Profile
from graphopt.lowering.tuning.roofline import LOAD_SECONDS, SIMDS
from graphopt.rocm.gpus import Gpu

_MOST_STEPPED = 3
"""Up to this many tokens, a chunk would be mostly padding."""


def routine_choices(
    profile: Profile[Dim], gpu: Gpu, refused: Collection[Tiles]
) -> tuple[Choice, ...]:
    """For each range of lengths, the first tiling that is not refused. Empty if one has none."""
    choices, length = [], profile.extents[1]
    for limit, options in _ranges(profile, gpu):
        if isinstance(length, int) and limit is not None and length > limit:
            continue
        if (tiles := next((x for x in options if x not in refused), None)) is None:
            return ()
        choices.append(Choice(tiles, None if isinstance(length, int) else limit, 1))
        if choices[-1].limit is None:
            break
    return tuple(choices)


def lean_routine(profile: Profile[Dim], gpu: Gpu, refused: Collection[Tiles]) -> Tiles | None:
    """For any length, with registers to spare."""
    ranges = _ranges(profile, gpu)
    options = ranges[-1 if profile.traits.kind == CAUSAL else 0][1]
    return next((x for x in reversed(options) if x not in refused), None)


def _ranges(profile: Profile[Dim], gpu: Gpu) -> list[tuple[int | None, list[Tiles]]]:
    kind = profile.traits.kind
    if kind == BOUNDS:
        return [(None, [Tiles(1, 1)])]
    if kind == BAG:
        return [(None, _bag(gpu))]
    return _causal(profile, gpu) if kind == CAUSAL else _recurrence(profile, gpu)


def _bag(gpu: Gpu) -> list[Tiles]:
    """`columns` are a lane's at most, and `depth` rows are on their way to it at once.

    Single waves spread a small batch over many units. With one on each SIMD, the rows in flight
    must cover the memory's latency: four each on gfx942, and eight on gfx950.
    """
    in_flight = gpu.bandwidth / gpu.compute_units * LOAD_SECONDS
    rows = covering(-int(-in_flight // (SIMDS * gpu.wave_size * VECTOR_BYTES)), 8)
    shapes = (16, rows), (16, max(rows // 2, 1)), (8, 2), (4, 1)
    return [Tiles(1, columns, depth, waves=1) for columns, depth in shapes]


def _causal(profile: Profile[Dim], gpu: Gpu) -> list[tuple[int | None, list[Tiles]]]:
    """A tile of several tokens must reach past the state, which one program alone may read."""
    _, _, history, channels = profile.extents
    each = VECTOR_BYTES // profile.traits.element_bytes
    one_token = [Tiles(1, covering(channels, gpu.wave_size * n), waves=1) for n in (each, 1)]
    shapes = [(max(rows, covering(history)), n) for rows, n in ((32, 64), (16, 32), (8, 16))]
    return [(1, one_token), (None, [Tiles(rows, covering(channels, n)) for rows, n in shapes])]


def _recurrence(profile: Profile[Dim], gpu: Gpu) -> list[tuple[int | None, list[Tiles]]]:
    """A head is shared among programs by its columns, the more finely the fewer heads there are."""
    heads, _, _, width = profile.extents
    widths = (32, 16) if typical(heads, 1) * typical(width) >= 32 * gpu.compute_units else (16,)
    stepped = [Tiles(1, covering(width, n), waves=waves) for n, waves in ((32, 4), (16, 4), (8, 4))]
    if profile.traits.stepwise:
        return [(None, stepped)]
    shapes = product((32, MATRIX_TILE), widths, (4, 8))
    if not gpu.float32_matrix:  # Operands in three pieces leave no room for more.
        shapes = product((MATRIX_TILE,), (MATRIX_TILE,), (8, 16))
    chunked = [Tiles(chunk, columns, waves=waves) for chunk, columns, waves in shapes]
    return [(_MOST_STEPPED, stepped), (None, chunked + stepped)]
