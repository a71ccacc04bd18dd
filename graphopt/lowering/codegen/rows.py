"""Kernels whose lanes work together along rows: reductions, scans and selection."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from graphopt.ir.dims import ceildiv, maximum
from graphopt.ir.polynomial import Dim
from graphopt.lowering import scalars as s
from graphopt.lowering.codegen.indices import Tile
from graphopt.lowering.codegen.source import Term
from graphopt.lowering.codegen.spelling import combined, full, neutral, register_type
from graphopt.lowering.codegen.writer import Writer
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.indexing import Var
from graphopt.lowering.loop_ir import Loop, loop_vars, loops_of, passes_before, position
from graphopt.lowering.splitting import part_of, piece_of, steps_of_part
from graphopt.lowering.tuning.candidates import Tiles, is_resident
from graphopt.lowering.tuning.profile import Profile


def reduction(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    """A row that fits one tile is loaded once. A longer one takes a loop for each pass."""
    (row,), (column,), piece = nest.outer, nest.inner, piece_of(tiles)
    programs = w.share_out((row, (tiles.rows, 1)), (part_of(tiles), ()))
    loops = loops_of(*nest.scalars)
    filling = [store for store in nest.stores if column in loop_vars(*store.index)]
    if tiles.split > 1 and any(piece in loop.over for loop in loops):
        w.bind_tile(piece, (1, tiles.split))

    def at_once(loop: Loop) -> Term:
        var, count = (piece, tiles.split) if piece in loop.over else (column, tiles.columns)
        return reduce_resident(w, loop, var, (tiles.rows, count))

    w.on_loop = at_once
    if is_resident(profile, tiles):
        w.bind_tile(column, (1, tiles.columns))
        for store in filling:
            w.store(store, [row, column])
    else:
        loops = [loop for loop in loops if piece not in loop.over]
        for done in range(max(passes_before(store.value, column) for store in nest.stores) + 1):
            due = [loop for loop in loops if max(passes_before(loop, column), 1) == done + 1]
            stores = [store for store in filling if passes_before(store.value, column) == done]
            if due or stores:
                with _accumulating(w, due, column, tiles):
                    for store in stores:
                        w.store(store, [row, column])
    for store in (store for store in nest.stores if store not in filling):
        w.store(store, [row])
    return programs


def scan(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    (row, column), (loop,), tile = nest.outer, loops_of(*nest.scalars), tiles[:2]
    programs = w.share_out((row, (tiles.rows, 1)))
    start = neutral(loop.kind, loop.dtype)
    w.line(f"carry = {full((tiles.rows, 1), start, loop.dtype)}")
    with _across(w, column, tiles):
        terms = w.whole("terms", w.filled(loop.args[0], column, start), tile)
        w.line(
            f"running = {combined(loop.kind, loop.dtype, 'carry', f'tl.{loop.kind}({terms}, 1)')}"
        )
        w.line(f"carry = {_last_column('running', tile)}[:, None]")
        w.define(loop, Term("running", w.level, tile))
        for store in nest.stores:
            w.store(store, nest.outer)
    return programs


def select(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    """Each pick is the greatest integer key after the pick before it. Ties go to the first."""
    (row, pick), (loop,), tile = nest.outer, loops_of(*nest.scalars), tiles[:2]
    (column,), key_type, each_row = loop.over, loop.args[0].dtype, (tiles.rows, 1)
    programs = w.share_out((row, (tiles.rows, 1)))
    none = w.index(column.extent)
    w.line(f"last_key = {full(each_row, neutral('min', key_type), key_type)}")
    w.line(f"last_at = tl.full({list(each_row)}, -1, {w.index_type})")
    with w.loop(pick, 0, w.index(pick.extent)):
        w.line(f"best = {full(tile, neutral('max', key_type), key_type)}")
        w.line(f"at = tl.full({list(tile)}, {none}, {w.index_type})")
        with _across(w, column, tiles):
            key = w.value(loop.args[0])
            later = f"({key} < last_key) | (({key} == last_key) & (column > last_at))"
            tests = [f"({later})", f"(({key} > best) | (at == {none}))", *w.in_range(column)]
            w.line(f"better = {' & '.join(map(str, tests))}")
            w.line(f"best = tl.where(better, {key}, best)")
            w.line("at = tl.where(better, column, at)")
        w.line("last_key = tl.max(best, 1)[:, None]")
        w.line(f"last_at = tl.min(tl.where(best == last_key, at, {none}), 1)[:, None]")
        w.define(loop, w.let("chosen", Term("last_at.to(tl.int64)", w.level, each_row)))
        for store in nest.stores:
            w.store(store, [row])
    return programs


@contextmanager
def _across(w: Writer, column: Var, tiles: Tiles) -> Iterator[str]:
    """A loop over this program's tiles of a row. Yields how many came before the one at hand."""
    steps = ceildiv(column.extent, tiles.columns)
    first, stop = (w.index(bound) for bound in steps_of_part(steps, tiles))
    with w.loop(Var("step", steps), 0 if tiles.split == 1 else first, stop) as step:
        w.bind_tile(column, (1, tiles.columns), step)
        yield str(step) if tiles.split == 1 else f"{step} - {first}"


@contextmanager
def _accumulating(w: Writer, loops: Sequence[Loop], column: Var, tiles: Tiles) -> Iterator[None]:
    """Lanes keep to themselves through the loop, and meet only after it."""
    tile, names = tiles[:2], {loop: w.fresh(loop.kind) for loop in loops}
    with _across(w, column, tiles) as trips:
        for loop, name in names.items():
            start = neutral(loop.kind, loop.dtype)
            w.line_before_block(f"{name} = {full(tile, start, loop.dtype)}")
            if loop.kind == "deviation":
                _welford_step(w, loop, name, column, tile, trips)
            else:
                term = w.let("v", w.filled(loop.args[0], column, start))
                w.line(f"{name} = {combined(loop.kind, loop.dtype, name, term)}")
        yield
    for loop, name in names.items():
        if loop.kind == "deviation":
            count = f"tl.maximum(tl.sum({name}_count, 1), 1.0)"
            w.line(f"{name}_mean -= (tl.sum({name}_count * {name}_mean, 1) / {count})[:, None]")
            w.line(f"{name} += {name}_count * {name}_mean * {name}_mean")
        w.define(loop, _across_lanes(w, loop, Term(name, 0, tile)))


def _welford_step(w: Writer, loop: Loop, name: str, column: Var, tile: Tile, trips: str) -> None:
    """One pass gives the deviation with no loss to a large mean."""
    for part in ("mean", "count"):
        w.line_before_block(f"{name}_{part} = {full(tile, 0, loop.dtype)}")
    gap, one = f"{w.value(loop.args[0])} - {name}_mean", "1.0"
    for mask in w.in_range(column):
        gap, one = f"tl.where({mask}, {gap}, 0.0)", f"tl.where({mask}, 1.0, 0.0)"
    w.line(f"{name}_gap = {gap}")
    w.line(f"{name}_share = 1.0 / tl.cast({trips} + 1, {register_type(loop.dtype)})")
    w.line(f"{name}_count += {one}")
    w.line(f"{name}_mean += {name}_gap * {name}_share")
    w.line(f"{name} += {name}_gap * (1.0 - {name}_share) * {name}_gap")


def reduce_resident(w: Writer, loop: Loop, var: Var, tile: Tile) -> Term:
    if loop.kind == "deviation":
        total = replace(loop, kind="sum")
        gap = s.sub(loop.args[0], s.div(total, position(maximum(var.extent, 1), loop.dtype)))
        return w.value(replace(total, args=(s.mul(gap, gap),)))
    terms = w.filled(loop.args[0], var, neutral(loop.kind, loop.dtype))
    return _across_lanes(w, loop, w.whole("terms", terms, tile))


def _across_lanes(w: Writer, loop: Loop, terms: Term) -> Term:
    if loop.kind == "prod":
        text = _last_column(f"tl.cumprod({terms}, 1)", terms.shape)
    else:
        text = f"tl.{ {'deviation': 'sum', 'peak': 'max'}.get(loop.kind, loop.kind) }({terms}, 1)"
    if loop.kind in ("max", "min") and loop.dtype.is_floating_point():  # Triton's skip NaN.
        text = f"({text} + tl.sum(tl.where({terms} != {terms}, {terms}, 0.0), 1))"
    if loop.dtype.is_integer():
        text += f".to({register_type(loop.dtype)})"
    return w.let(loop.kind, Term(f"{text}[:, None]", terms.level, (terms.shape[0], 1)))


def _last_column(matrix: str, tile: Tile) -> str:
    return f"tl.sum(tl.where(tl.arange(0, {tile[1]})[None, :] == {tile[1] - 1}, {matrix}, 0), 1)"
