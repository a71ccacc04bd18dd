"""Picks a kernel's tilings. With dynamic sizes there may be a few, each for a range of sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from graphopt.ir.polynomial import Dim, product, symbols_of
from graphopt.ir.weights import Array
from graphopt.lowering.access import typical
from graphopt.lowering.tuning.candidates import Tiles, candidates
from graphopt.lowering.tuning.profile import Profile
from graphopt.lowering.tuning.roofline import least_seconds, seconds
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.tables import Row

_MOST_RANGES = 3
_GAIN_FOR_A_KERNEL = 0.05
"""Another range, which is another kernel to build, must save this share of the time on average."""

_SAMPLED_SIZES = sorted({round(2 ** (step / 2)) for step in range(50)})
_SAMPLED_BATCHES = (1, 8)
_LONGEST_SAMPLE_SECONDS = 3e-4


class Choice(NamedTuple):
    tiles: Tiles
    limit: int | None
    """The largest `measure` that it is for; None for the last."""
    size: int
    """A value of the dynamic sizes that falls in the middle of its range."""
    row: Row | None = None
    """The tuned table's, if the tiles are not the cost model's."""


def measure(profile: Profile[Dim]) -> Dim:
    """The one number by which a launch picks its range.

    The first extent only repeats the others' work, so it counts only if they are all static.
    """
    if profile.traits.is_routine:
        return profile.extents[1]
    first, *others = profile.extents[: 2 if profile.traits.kind == "attention" else None]
    dynamic = [size for size in others if not isinstance(size, int)]
    return product(dynamic) if dynamic else first


@lru_cache(maxsize=1024)
def choose(profile: Profile[Dim], gpu: Gpu, refused: frozenset[Tiles]) -> tuple[Choice, ...]:
    """Empty if every candidate is `refused`."""
    options = [tiles for tiles in candidates(profile, gpu) if tiles not in refused]
    if not options:
        return ()
    measures, sizes = zip(*_samples(profile, gpu))
    costs = np.array([_costs(profile, size, options, gpu) for size in sizes])

    def cost(edges: tuple[int, ...]) -> float:
        ranges = sum(costs[start:end].sum(0).min() for start, end in pairwise(edges))
        return float(ranges) / len(sizes) + _GAIN_FOR_A_KERNEL * len(edges)

    inner = range(1, len(sizes))
    cuts = (cut for count in range(_MOST_RANGES) for cut in combinations(inner, count))
    return tuple(
        Choice(
            options[costs[start:end].sum(0).argmin()],
            math.isqrt(measures[end - 1] * measures[end]) if end < len(sizes) else None,
            sizes[(start + end) // 2],
        )
        for start, end in pairwise(min(((0, *cut, len(sizes)) for cut in cuts), key=cost))
    )


@lru_cache(maxsize=1024)
def choose_lean(
    profile: Profile[Dim], gpu: Gpu, refused: frozenset[Tiles], size: int | None = None
) -> Tiles | None:
    """One unsplit tiling that leaves registers to spare, for `size` or else for large sizes.

    The general kernel needs them for its 64-bit indices and narrow loads.
    """
    options = [t for t in candidates(profile, gpu) if t.split == 1 and t not in refused]

    def share(tiles: Tiles) -> float:
        staged = (tiles.rows + tiles.columns) * tiles.depth if tiles.depth > 1 else 0
        return (tiles.rows * tiles.columns + 2 * staged) / (tiles.waves * gpu.wave_size)

    roomy = 48 if profile.traits.kind == "dot" else 8
    lean = [t for t in options if share(t) <= roomy] or sorted(options, key=share)[:1]
    costs = _costs(profile, size or list(_samples(profile, gpu))[-1][1], lean, gpu)
    return lean[costs.argmin()] if lean else None


def _costs(profile: Profile[Dim], size: int, options: list[Tiles], gpu: Gpu) -> Array:
    """Logarithms, so that a small size's time counts as much as a large one's."""
    samples = {_at(profile, size, batch) for batch in _SAMPLED_BATCHES}
    return np.log([[seconds(x, tiles, gpu) for tiles in options] for x in sorted(samples)]).mean(0)


def _at(profile: Profile[Dim], size: int, batch: int) -> Profile[int]:
    """Sizes that are only in the first extent, and not in the measure, are at `batch`."""
    batches = symbols_of(profile.extents[0]) - symbols_of(measure(profile))
    given = frozenset((symbol, batch) for symbol in batches)
    return profile.at(lambda dim: max(typical(dim, size, given=given), 1))


def _samples(profile: Profile[Dim], gpu: Gpu) -> Iterator[tuple[int, int]]:
    """Measures and their sizes, each twice the work of the last, until the GPU is long full."""
    last = 0
    for size in _SAMPLED_SIZES:
        work = max(typical(measure(profile), size), 1)
        if work >= 2 * last:
            yield (last := work), size
            if least_seconds(_at(profile, size, 1), gpu) > _LONGEST_SAMPLE_SECONDS:
                return
