"""TopK along rows. The anchor's one operand is an integer key, and it gives each pick's column."""

from __future__ import annotations

from dataclasses import dataclass

from graphopt.ir.symbolic.polynomial import Dim
from graphopt.lowering.emit.source import Term
from graphopt.lowering.emit.spelling import full, neutral
from graphopt.lowering.emit.writer import Writer
from graphopt.lowering.loop_ir.tensors import Group
from graphopt.lowering.templates.common.problem import Size
from graphopt.lowering.templates.common.rows import RowsProblem, Streaming, across_row, row_traits
from graphopt.lowering.templates.common.template import Tensors
from graphopt.plan.tiles import Tiles


@dataclass(frozen=True)
class SelectProblem(RowsProblem):
    picks: Size


class Select(Streaming[SelectProblem]):
    name = "select"

    def matches(self, group: Group) -> bool:
        return group.has_anchor("select")

    def problem(self, nest: Group, tensors: Tensors) -> SelectProblem:
        (row, pick), (column,) = nest.outer, nest.loops[0].over
        traits = row_traits(nest, tensors, column)
        return SelectProblem(row.extent, column.extent, pick.extent, **traits)

    def passes(self, problem: SelectProblem, tiles: Tiles) -> int:
        return problem.picks

    def emit(self, w: Writer, nest: Group, problem: SelectProblem, tiles: Tiles) -> Dim:
        """Each pick is the greatest integer key after the pick before it. Ties go to the first."""
        (row, pick), (loop,), tile = nest.outer, nest.loops, tiles[:2]
        (column,), key_type, each_row = loop.over, loop.args[0].dtype, (tiles.rows, 1)
        programs = w.share_out((row, (tiles.rows, 1)))
        none = w.index(column.extent)
        w.line(f"last_key = {full(each_row, neutral('min', key_type), key_type)}")
        w.line(f"last_at = tl.full({list(each_row)}, -1, {w.index_type})")
        with w.loop(pick, 0, w.index(pick.extent)):
            w.line(f"best = {full(tile, neutral('max', key_type), key_type)}")
            w.line(f"at = tl.full({list(tile)}, {none}, {w.index_type})")
            with across_row(w, column, tiles):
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


SELECT = Select()
