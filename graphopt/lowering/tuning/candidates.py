"""The tilings worth considering for a kernel, without those that would spill or overflow LDS."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from graphopt.ir.polynomial import Dim
from graphopt.lowering.tuning.profile import CACHE_LINE, Profile
from graphopt.rocm.gpus import Gpu

VECTOR_BYTES = 16
MATRIX_TILE = 16
"""Below this, Triton uses no matrix instruction."""

_STRIDED_LANES = 128
_SPLITS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_ADDRESSING_REGISTERS = 32


class Tiles(NamedTuple):
    """A program's share: `rows` by `columns` elements, or rows of m by columns of n."""

    rows: int
    columns: int
    depth: int = 1
    """How far one trip of a product's loop goes along k."""
    waves: int = 4
    stages: int = 1
    split: int = 1
    """How many programs share one sum. A later kernel adds up their parts."""


def candidates(profile: Profile[Dim], gpu: Gpu) -> list[Tiles]:
    """Never empty: where nothing is estimated to fit, the leanest tiling is all there is."""
    found = list(dict.fromkeys(_CANDIDATES[profile.traits.kind](profile, gpu)))

    def load(tiles: Tiles) -> float:
        # The estimate is rough, and beyond half of CDNA's registers only one wave fits a SIMD.
        room = min(gpu.registers * 3 // 4, 256) - 32 * (tiles.waves > 4)
        return max(registers(profile, tiles, gpu) / room, lds_bytes(profile, tiles) / gpu.lds_bytes)

    return [tiles for tiles in found if load(tiles) <= 1] or [min(found, key=load)]


def registers(profile: Profile[Dim], tiles: Tiles, gpu: Gpu) -> int:
    """An estimate for one lane. The compiler has the last word."""
    traits, lanes, (m, n, k) = profile.traits, tiles.waves * gpu.wave_size, tiles[:3]
    operands: tuple[int, ...]
    if traits.kind == "dot":
        kept, operands = m * n * (traits.accumulators + bool(traits.block)), (m * k, n * k)
    elif traits.kind == "attention":
        depth, width = head_tiles(profile)
        kept, operands, k = m * (width + 2 * n), (m * depth, n * depth, n * width), max(depth, n)
    else:
        words: float = max(traits.element_bytes // 4, 1) * (2 if traits.strided else 1)
        live = min(traits.loads[0], 8) + traits.accumulators + traits.operations // 32
        return _ADDRESSING_REGISTERS + int(max(m * n // lanes, 1) * live * words)
    # An operand with a prologue is unpacked to a register an element.
    words = 2 if traits.operations > 2 else max(traits.element_bytes, 2) / 2
    staged = sum(count * size for count, size in zip(traits.loads, operands)) * words
    if traits.element_bytes == 4 and not gpu.float32_matrix:
        # Multiply-adds hold a lane's whole rows and columns of both operands.
        staged += k * lanes * max(kept / lanes, 1) ** 0.5
    elif traits.kind == "dot":  # So does a wave, for its matrix instructions.
        staged += k * (kept * tiles.waves) ** 0.5 * traits.element_bytes / 4
    return _ADDRESSING_REGISTERS + int((kept + staged) / lanes)


def lds_bytes(profile: Profile[Dim], tiles: Tiles) -> int:
    traits, (m, n, k) = profile.traits, tiles[:3]
    if traits.kind == "dot":
        return max((m + n * traits.accumulators) * k * traits.element_bytes, m * n * 2)
    if traits.kind == "attention":
        depth, width = head_tiles(profile)
        return (m * max(depth, n) + n * max(depth, width)) * traits.element_bytes
    return 0


def head_tiles(profile: Profile[Dim]) -> tuple[int, int]:
    """A whole head is one tile."""
    depth, width = (covering(size, least=MATRIX_TILE) for size in profile.extents[3:])
    return depth, width


def is_resident(profile: Profile[Dim], tiles: Tiles) -> bool:
    """Whether a row stays in registers, so that it is read once however many passes it takes."""
    length = profile.extents[1]
    return isinstance(length, int) and length <= tiles.columns


def _pointwise(profile: Profile[Dim], gpu: Gpu) -> Iterator[Tiles]:
    traits, (rows, length) = profile.traits, profile.extents
    if rows != 1:
        side = min(2 * CACHE_LINE // traits.element_bytes, 64)
        return (Tiles(covering(rows, size), covering(length, size)) for size in (side, side // 2))
    vector = _vector(profile)
    if traits.has_window:  # Its taps give the loads in flight that unrolling gives elsewhere.
        shapes = list(product((4, 2, 1), (1, 2) if traits.strided else (vector,)))
    elif traits.strided:
        waves = _STRIDED_LANES // gpu.wave_size
        shapes = [(waves, 4 if traits.element_bytes >= 4 else 8), (waves, 1)]
    else:
        shapes = [(4, 4 * vector), (4, 2 * vector), (4, vector), (1, vector)]
    return (
        _trimmed(1, covering(length, waves * gpu.wave_size * each), waves, each, gpu)
        for waves, each in shapes
    )


def _rows(profile: Profile[Dim], gpu: Gpu) -> Iterator[Tiles]:
    """Lanes lie along whichever axis is contiguous, so that loads coalesce."""
    traits, (rows, length, *_) = profile.traits, profile.extents
    vector = _vector(profile)
    for waves, unroll in product((4, 2, 1, 8), (1, 2, 4, 8)):
        block = waves * gpu.wave_size * vector * unroll
        if traits.strided and rows != 1:
            across = (
                covering(rows, lines * CACHE_LINE // traits.element_bytes) for lines in (1, 4)
            )
            shapes = [(count, covering(length, max(block // count, 1))) for count in across]
        else:
            widest = max(block // covering(rows, traits.interleaved), 1)
            widths = [widest] if isinstance(length, int) else [widest, min(widest, 64)]
            shapes = [
                (covering(rows, block // covering(length, n)), covering(length, n)) for n in widths
            ]
        for shape in shapes:
            tiles = _trimmed(*shape, waves, vector, gpu)
            may_split = traits.kind == "reduction" and not is_resident(profile, tiles)
            for split in _splits(length, tiles.columns) if may_split else (1,):
                yield tiles._replace(split=split)


def _dot(profile: Profile[Dim], gpu: Gpu) -> Iterator[Tiles]:
    traits, (_, rows, columns, depth) = profile.traits, profile.extents
    sides, shallowest = (
        (128, 64, 32, 16, 256),
        MATRIX_TILE * (2 if traits.element_bytes == 1 else 1),
    )
    for m, n, k in product(sides, sides, (64, 128, 32, 256, 16)):
        m, n = covering(rows, m, MATRIX_TILE), covering(columns, n, MATRIX_TILE)
        k = covering(depth, min(k, traits.block or k), shallowest)
        if k * traits.element_bytes <= 4 * CACHE_LINE and max(m, n) <= 8 * min(m, n):
            waves = 8 if m * n > 128 * 128 else min(m * n // MATRIX_TILE**2, 4)
            # A narrow tile needs more lanes to load its operands than to multiply them.
            waves = max(waves, min((m + n) * k // (32 * gpu.wave_size), 4))
            waves = 1 << waves.bit_length() - 1
            yield from (Tiles(m, n, k, waves, 2, split) for split in _splits(depth, k)[:5])


def _attention(profile: Profile[Dim], gpu: Gpu) -> Iterator[Tiles]:
    _, queries, keys, *_ = profile.extents
    for m, n, waves in product((128, 64, 32, 16), (64, 32, 16, 128), (4, 2, 1)):
        m, n = covering(queries, m, MATRIX_TILE), covering(keys, n, MATRIX_TILE)
        if waves >= min(m // MATRIX_TILE, 4):
            yield Tiles(m, n, waves=waves)


def _splits(length: Dim, step: int) -> list[int]:
    return [n for n in _SPLITS if n == 1 or not isinstance(length, int) or n * step <= length]


def _vector(profile: Profile[Dim]) -> int:
    """The elements in one lane's 128-bit access."""
    return VECTOR_BYTES // profile.traits.element_bytes


def _trimmed(rows: int, columns: int, waves: int, each: int, gpu: Gpu) -> Tiles:
    """A tile that a small tensor has cut down needs fewer waves."""
    return Tiles(rows, columns, waves=max(min(rows * columns // (gpu.wave_size * each), waves), 1))


def covering(size: Dim, most: int = 1 << 16, least: int = 1) -> int:
    """The power of two that covers `size`, within the limits."""
    enough = 1 << max(size - 1, 0).bit_length() if isinstance(size, int) else most
    return max(min(enough, most), least)


_CANDIDATES: dict[str, Callable[[Profile[Dim], Gpu], Iterator[Tiles]]] = {
    "attention": _attention,
    "dot": _dot,
    "pointwise": _pointwise,
    "reduction": _rows,
    "scan": _rows,
    "select": _rows,
}
