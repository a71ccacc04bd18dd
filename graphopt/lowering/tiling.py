"""Tile sizes, from a kernel's loops and the description of a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from graphopt.ir.dims import ShapeConflict
from graphopt.ir.polynomial import Dim, evaluate, symbols_of
from graphopt.lowering.fusion import Nest
from graphopt.lowering.loop_ir import Load, Loop, walk
from graphopt.rocm.gpus import Gpu

_WAVES = 4
_VECTOR_BYTES = 16
_SMALLEST_MATRIX_TILE = 16
_LONGEST_ROW_IN_REGISTERS = 4096
_TYPICAL_SIZE = 32
"""What a dynamic size is taken to be, when a tile must be chosen before it is known."""


@dataclass(frozen=True)
class Tiles:
    sizes: dict[str, int]
    num_warps: int = _WAVES
    num_stages: int = 1


def choose_tiles(nest: Nest, gpu: Gpu) -> Tiles:
    return _CHOOSERS[nest.kind](nest, gpu)


def template_of(nest: Nest) -> Loop:
    return next(part for part in walk(nest.value) if isinstance(part, Loop))


def _pointwise(nest: Nest, gpu: Gpu) -> Tiles:
    return Tiles({"x": _fit(nest.axes[0].extent, _one_vector_each(nest, gpu))})


def _reduction(nest: Nest, gpu: Gpu) -> Tiles:
    """A short row stays in registers, so that it is read once however many passes it takes."""
    rows, length = (axis.extent for axis in nest.axes)
    block = _one_vector_each(nest, gpu)
    if isinstance(length, int) and length <= _LONGEST_ROW_IN_REGISTERS:
        columns = _power_of_two(length)
    else:
        columns = min(_power_of_two(4 * _typical(length)), block)
    return Tiles({"row": _fit(rows, max(block // columns, 1)), "column": columns})


def _dot(nest: Nest, gpu: Gpu) -> Tiles:
    """Large tiles reuse more, so they are taken once there are enough to give every CU one."""
    template = template_of(nest)
    batch, rows, columns = (axis.extent for axis in nest.axes)
    large_tiles = _typical(batch) * (_typical(rows) // 128) * (_typical(columns) // 128)
    side = 128 if large_tiles >= gpu.compute_units and gpu.wave_size == 64 else 64
    m, n = (_fit(size, side, _SMALLEST_MATRIX_TILE) for size in (rows, columns))
    # Both operands' tiles take half the LDS at most, so that two workgroups share a CU.
    depth = gpu.lds_bytes // 2 // ((m + n) * template.dtype.bitwidth // 8)
    depth = min(_power_of_two(depth + 1) // 2, gpu.wave_size)
    k = _fit(template.over[0].extent, depth, _SMALLEST_MATRIX_TILE)
    return Tiles({"m": m, "n": n, "k": k}, num_stages=2)


def _attention(nest: Nest, gpu: Gpu) -> Tiles:
    """A whole head is one tile; the wider it is, the fewer queries and keys fit beside it."""
    keys, _, depth, _ = (var.extent for var in template_of(nest).over)
    _, queries, _, width = (axis.extent for axis in nest.axes)
    c, d = (max(_power_of_two(_typical(size)), _SMALLEST_MATRIX_TILE) for size in (depth, width))
    room = gpu.wave_size * 64 // max(c, d, 64)
    m, n = (_fit(size, room, _SMALLEST_MATRIX_TILE) for size in (queries, keys))
    return Tiles({"m": m, "n": n, "c": c, "d": d})


def _one_vector_each(nest: Nest, gpu: Gpu) -> int:
    """The elements in a block whose every lane makes one 128-bit access."""
    dtypes = [part.dtype for part in walk(nest.value) if isinstance(part, Load)]
    narrowest = max(min(dtype.bitwidth for dtype in (nest.output.dtype, *dtypes)) // 8, 2)
    return _WAVES * gpu.wave_size * _VECTOR_BYTES // narrowest


def _fit(size: Dim, most: int, least: int = 1) -> int:
    return max(min(_power_of_two(size), most) if isinstance(size, int) else most, least)


def _typical(size: Dim) -> int:
    try:
        return evaluate(size, dict.fromkeys(symbols_of(size), _TYPICAL_SIZE))
    except ShapeConflict:
        return _TYPICAL_SIZE


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


_CHOOSERS = {"pointwise": _pointwise, "reduction": _reduction, "dot": _dot, "attention": _attention}
