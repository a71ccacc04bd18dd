"""Packed codes and their scales repeat along a tile. Doing so in registers keeps loads wide."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from graphopt.ir.symbolic.dims import ceildiv
from graphopt.ir.symbolic.polynomial import Dim
from graphopt.lowering.emit.source import Term
from graphopt.lowering.emit.writer import Writer
from graphopt.lowering.loop_ir.access import run_length
from graphopt.lowering.loop_ir.expressions import Load, rewrite
from graphopt.lowering.loop_ir.indexing import Var


def load_runs_once(
    w: Writer, load: Load, var: Var, which: object = None, ends: Collection[Dim] = ()
) -> None:
    """`var` has the values of tile number `which`. The conditions in `ends` only cut it short."""
    lanes, own = w.find(var), tuple(x for x in load.where if x not in ends)
    if lanes is None or var not in load.free or w.find(load):
        return
    size = max(lanes.shape)
    if (run := run_length(replace(load, where=own), var, size)) == 1:
        return
    axis, runs = lanes.shape.index(size), Var(f"{var.name}_by_{run}", ceildiv(var.extent, run))
    if runs.extent != 1 and not w.find(runs):
        with w.outside(lanes.level):
            w.bind_tile(runs, (1, size // run) if axis else (size // run, 1), which)
    term = w.value(rewrite(load, {var: runs.index * run}))
    if term.shape and term.shape[axis] > 1:
        spread, tile = list(term.shape), list(term.shape)
        spread.insert(axis + 1, run)
        tile[axis] = size
        text = f"tl.broadcast_to(tl.expand_dims({term}, {axis + 1}), {spread})"
        term = w.let("v", Term(f"tl.reshape({text}, {tile})", term.level, tuple(tile)))
    w.define(load, term)
