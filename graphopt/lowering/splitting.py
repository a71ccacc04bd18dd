"""Shares long sums among programs. Each stores its part, and a later kernel combines the parts.

Atomics would save that kernel, but the order of their additions, and so the result, would vary.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.dims import Shape, ceildiv, maximum, minimum
from graphopt.ir.polynomial import Dim
from graphopt.lowering import scalars as s
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.indexing import Var, extents, indices
from graphopt.lowering.loop_ir import (
    FLOAT,
    HALVES,
    Loop,
    Scalar,
    Tensor,
    loop_vars,
    loops_of,
    passes_before,
    position,
    rewrite,
)
from graphopt.lowering.routines import Store
from graphopt.lowering.tuning.candidates import Tiles

Workspace = Callable[[ir.DataType, Shape], Tensor]


class Stage(NamedTuple):
    nest: Group
    finishes: bool = False
    """Whether it only combines parts, and so is not split itself."""


def part_of(tiles: Tiles) -> Var:
    """Which share of a sum a program has."""
    return Var("part", tiles.split)


def piece_of(tiles: Tiles) -> Var:
    """Runs over the parts that an earlier stage has stored."""
    return Var("piece", tiles.split)


def steps_of_part(steps: Dim, tiles: Tiles) -> tuple[Dim, Dim]:
    """Where a program begins and stops, in a loop of `steps`."""
    each, part = ceildiv(steps, tiles.split), part_of(tiles).index
    return part * each, minimum((part + 1) * each, steps)


def split_dot(nest: Group, tiles: Tiles, workspace: Workspace) -> list[Stage]:
    """The last stage is a pointwise group, not yet a nest."""
    part, place = part_of(tiles), indices(nest.outer)
    stores, sums = [], {}
    for loop in loops_of(*nest.scalars):
        parts = workspace(_kept_type(loop), (tiles.split, *extents(nest.outer)))
        stores.append(Store(parts.id, (part.index, *place), loop))
        sums[loop] = _pairwise([parts.load((number, *place)) for number in range(tiles.split)])
    last = tuple(store.replacing(sums) for store in nest.stores)  # type: ignore[arg-type]
    running = tuple(var for var in nest.outer if var.extent != 1)
    return [
        Stage(replace(nest, stores=tuple(stores))),
        Stage(replace(nest, kind="pointwise", outer=running, stores=last), finishes=True),
    ]


def split_reduction(nest: Group, tiles: Tiles, workspace: Workspace) -> list[Stage]:
    """One stage for each pass over the row. Each combines the parts of those before it."""
    (row,), (column,) = nest.outer, nest.inner
    part, piece = part_of(tiles), piece_of(tiles)
    each = ceildiv(ceildiv(column.extent, tiles.columns), tiles.split) * tiles.columns
    count = minimum(maximum(column.extent - piece.index * each, 0), each)
    loops = loops_of(*nest.scalars)
    loops += [replace(loop, kind="sum") for loop in loops if loop.kind == "deviation"]
    parts = {x: workspace(_kept_type(x), (row.extent, tiles.split)) for x in dict.fromkeys(loops)}
    pieces = {loop: tensor.load((row.index, piece.index)) for loop, tensor in parts.items()}
    whole: dict[Scalar, Scalar] = {
        loop: _combined(loop, pieces, piece, count, column.extent) for loop in parts
    }
    last = max(passes_before(loop, column) for loop in parts)
    stages = []
    for level in range(last + 1):
        stores = [
            Store(tensor.id, (row.index, part.index), _with_earlier_passes(loop, whole))
            for loop, tensor in parts.items()
            if passes_before(loop, column) == level + 1
        ]
        for store in nest.stores:
            fills = column in loop_vars(*store.index)
            if level == (passes_before(store.value, column) if fills else last):
                stores.append(store.replacing(whole))
        only_rows = level == last and not any(column in loop_vars(*x.index) for x in stores)
        stage = replace(nest, stores=tuple(stores), inner=(piece,) if only_rows else nest.inner)
        stages.append(Stage(stage, finishes=only_rows))
    return stages


def _with_earlier_passes(loop: Loop, whole: dict[Scalar, Scalar]) -> Loop:
    return replace(loop, args=tuple(rewrite(arg, {}, parts=whole) for arg in loop.args))


def _combined(
    loop: Loop, pieces: dict[Loop, Scalar], piece: Var, count: Dim, length: Dim
) -> Scalar:
    mine = pieces[loop]
    if loop.kind != "deviation":
        return Loop(mine.dtype, loop.kind, (piece,), (mine,))
    # A piece's deviation is from its own mean, which lies at some distance from the row's.
    sums = pieces[replace(loop, kind="sum")]
    mean = s.div(Loop(sums.dtype, "sum", (piece,), (sums,)), position(length, sums.dtype))
    gap = s.sub(s.div(sums, position(maximum(count, 1), sums.dtype)), mean)
    moved = s.add(mine, s.mul(position(count, sums.dtype), s.mul(gap, gap)))
    return Loop(mine.dtype, "sum", (piece,), (moved,))


def _kept_type(loop: Loop) -> ir.DataType:
    return FLOAT if loop.dtype in HALVES else loop.dtype


def _pairwise(terms: list[Scalar]) -> Scalar:
    half = len(terms) // 2
    return s.add(_pairwise(terms[:half]), _pairwise(terms[half:])) if half else terms[0]
