"""Kernels whose programs are dealt out among many tables: embedding bags and their bounds check."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphopt.ir.dims import ceildiv, modulo
from graphopt.ir.polynomial import Dim, ceil_div
from graphopt.lowering.bounds import FINDINGS
from graphopt.lowering.codegen.runs import load_runs_once
from graphopt.lowering.codegen.source import Term, built
from graphopt.lowering.codegen.writer import Writer
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.indexing import Var
from graphopt.lowering.loop_ir import FLOAT, INT64, Const, Local, loads_of, loop_vars, rewrite
from graphopt.lowering.routines import CHECKED_BY_A_PROGRAM, Part
from graphopt.lowering.tuning.candidates import VECTOR_BYTES, Tiles, covering
from graphopt.lowering.tuning.profile import Profile


def embedding_bag(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    """Lanes lie along a row, and a wave that a row does not fill takes several bags."""
    programs: Dim = 0
    for part in nest.parts:
        (bag, _, column), size = part.axes, part.operands["element_bytes"]
        assert isinstance(size, Const)
        each = min(int(VECTOR_BYTES / size.value), tiles.columns)
        width = covering(column.extent, block := tiles.waves * w.gpu.wave_size * each)
        tile = block // max(width, each), width
        across = ceildiv(column.extent, width)
        count = ceildiv(bag.extent, tile[0]) * across
        with _programs(w, programs, count):
            piece = None if across == 1 else f"own % {w.index(across)}"
            w.bind_tile(bag, (tile[0], 1), "own" if across == 1 else f"own // {w.index(across)}")
            w.bind_tile(column, (1, width), piece)
            _sum_members(w, part, tile, piece, tiles.depth)
            w.define(Local(FLOAT, f"total_{part.results[0]}"), Term("total", w.level, tile))
            for store in (x for x in nest.stores if x.tensor in part.results):
                w.store(store, [bag, column])
        programs += count
    return programs


def _sum_members(
    w: Writer, part: Part, tile: tuple[int, int], piece: str | None, most: int
) -> None:
    """In order. Each trip asks for `most` rows before it waits for the first."""
    (bag, member, column), length = part.axes, part.operands["length"]
    fixed = int(length.value) if isinstance(length, Const) else None
    at_once = ceil_div(fixed, ceil_div(fixed, most)) if fixed else most
    members = [Var(f"member_{n}", member.extent + 1) for n in range(at_once)]
    terms = [rewrite(part.operands["term"], {member: var.index}) for var in members]
    limit = w.let("length", w.zeroed(length, bag) if bag in length.free else w.value(length))
    longest = f"tl.max({limit})" if limit.shape else limit
    w.line(f"total = tl.zeros({list(tile)}, tl.float32)")
    with w.loop(Var("step", member.extent), 0, f"tl.cdiv({longest}, {at_once})") as step:
        for number, var in enumerate(members):
            w.bind(var, f"{step} * {at_once} + {number}")
            if fixed is None or number >= (modulo(fixed, at_once) or at_once):  # type: ignore[operator]
                inside = built(f"{var.name} < {limit}", Term(var.name, w.level), limit)
                w.define((var, "in range"), w.let("inside", inside))
        for loads in reversed(list(zip(*map(loads_of, terms)))):
            for load in (x for x in loads if x.free <= {bag, column, *members}):
                load_runs_once(w, load, column, piece)
                w.value(load)
        for var, term in zip(members, terms):
            w.line(f"total += {w.zeroed(term, var)}")


def bounds_check(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    """A program adds its faults to the count with one atomic, and only if it has any."""
    for name in ("faults", *FINDINGS):
        w.line(f"{name} = tl.full([], {-1 if name == 'part' else 0}, tl.int64)")
        w.define(Local(INT64, name), Term(name))
    programs: Dim = 0
    for number, part in enumerate(nest.parts):
        (at,), tile = part.axes, (CHECKED_BY_A_PROGRAM,)
        count = ceildiv(at.extent, *tile)
        with _programs(w, programs, count):
            w.bind_tile(at, tile, "own")
            bad = w.whole("bad", w.filled(part.operands["bad"], at, False), tile)
            w.line(f"faults = tl.sum({bad}.to(tl.int64))")
            w.line(f"place = tl.min(tl.where({bad}, at, {INT64.max}))")
            w.line(f"value = tl.sum(tl.where(at == place, {w.value(part.operands['value'])}, 0))")
            w.line(f"limit = {w.value(part.operands['limit'])}")
            w.line(f"part = tl.where(faults > 0, {number}, part)")
        programs += count
    tally, *findings = nest.stores
    for block in loop_vars(*findings[0].index):
        w.bind(block, "program")
    for store in findings:
        w.store(store, [])
    with w.block("if faults > 0"):
        w.store(tally, [])
    return programs


@contextmanager
def _programs(w: Writer, first: Dim, count: Dim) -> Iterator[None]:
    """A block for `count` programs, which number themselves as `own`."""
    start, end = (x if isinstance(x, int) else w.size(x) for x in (first, first + count))
    with w.block(f"if (program >= {start}) & (program < {end})"):
        w.line(f"own = program - {start}")
        yield
