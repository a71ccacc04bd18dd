"""Kernels on matrix instructions: the product, which convolutions use too, and attention."""

from __future__ import annotations

from graphopt.ir.dims import ceildiv, modulo
from graphopt.ir.polynomial import Dim, Expr
from graphopt.lowering import scalars as s
from graphopt.lowering.codegen.arithmetic import multiply_add
from graphopt.lowering.codegen.indices import Tile
from graphopt.lowering.codegen.runs import load_runs_once
from graphopt.lowering.codegen.source import Term, built
from graphopt.lowering.codegen.spelling import full
from graphopt.lowering.codegen.writer import Writer
from graphopt.lowering.float8 import FNUZ, OCP
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.indexing import Var
from graphopt.lowering.loop_ir import (
    ONES,
    Apply,
    Loop,
    Position,
    Scalar,
    Score,
    all_hold,
    loads_of,
    loops_of,
    rewrite,
    walk,
)
from graphopt.lowering.splitting import part_of, steps_of_part
from graphopt.lowering.tuning.candidates import Tiles, head_tiles
from graphopt.lowering.tuning.profile import Profile

_LOWEST = 'float("-inf")'
EXACT = 'input_precision="ieee"'
_FLOAT8_TYPES = {OCP: "tl.float8e4nv", FNUZ: "tl.float8e4b8"}


def dot(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    axes, (rows, columns, depth) = {var.name: var for var in nest.outer}, tiles[:3]
    m, n, loops = axes["m"], axes["n"], loops_of(*nest.scalars)
    shares = (axes["batch"], ()), (part_of(tiles), ()), (m, (rows, 1)), (n, (1, columns))
    programs = w.share_out(*shares)
    length = loops[0].over[0].extent
    step, lanes = Var("step", ceildiv(length, depth)), (Var("k_left", depth), Var("k_right", depth))
    w.bind_tile(lanes[0], (1, depth))
    w.bind_tile(lanes[1], (depth, 1))

    def operand(loop: Loop, side: int) -> Term:
        """With k in terms of the step, a convolution's tap comes out as a scalar where it can."""
        k = Expr.of(step) * depth + Expr.of(lanes[side])
        tail = [] if modulo(length, depth) == 0 else [length - 1 - k]
        element = rewrite(loop.args[side], {loop.over[side]: k}, where=tail)
        for load in reversed(loads_of(element)) if isinstance(element, Apply) else ():
            load_runs_once(w, load, lanes[side], ends=tail)
        term = w.narrowed(s.select(all_hold(tail), element, 0))
        if number_type := _FLOAT8_TYPES.get(element.dtype):
            term = built(f"{term}.to({number_type}, bitcast=True)", term)
        return w.whole(("left", "right")[side], term, ((rows, depth), (depth, columns))[side])

    def added(loop: Loop, name: str) -> tuple[Tile, str]:
        """The accumulator's shape, and the statement that adds one step to it."""
        if loop.args[1] == ONES:
            return (rows, 1), f"{name} += tl.sum({operand(loop, 0)}.to(tl.int32), 1)[:, None]"
        if loop.args[0] == ONES:
            return (1, columns), f"{name} += tl.sum({operand(loop, 1)}.to(tl.int32), 0)[None, :]"
        operands = f"{operand(loop, 0)}, {operand(loop, 1)}"
        option = "out_dtype=tl.int32" if loop.args[0].dtype.is_integer() else EXACT
        if not loop.block:
            return (rows, columns), f"{name} = tl.dot({operands}, {name}, {option})"
        start = dict.fromkeys(loop.over, Expr.of(step) * depth)
        left, right = (w.value(rewrite(scale, start)) for scale in loop.args[2:])
        block = f"tl.dot({operands}, {option}).to(tl.float32) * {left}"
        return (rows, columns), f"{name} = {multiply_add(block, right, name)}"

    first, stop = (w.index(bound) for bound in steps_of_part(step.extent, tiles))
    with w.loop(step, 0 if tiles.split == 1 else first, stop):
        totals = {}
        for loop in loops:
            assert loop.block % depth == 0
            tile, statement = added(loop, name := w.fresh("total"))
            w.line(statement)
            w.line_before_block(f"{name} = {full(tile, 0, loop.dtype)}")
            totals[loop] = Term(name, 0, tile)
    for loop, total in totals.items():
        w.define(loop, total)
    for store in nest.stores:
        w.store(store, [m, n])
    return programs


def attention(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    """Flash attention: the softmax is kept as a running maximum and sum, and no score is stored."""
    (batch, m, head, d), (loop,) = nest.outer, loops_of(*nest.scalars)
    (rows, keys), (depth, width) = tiles[:2], head_tiles(profile)
    n, n_value, c_query, c_key = loop.over
    query, key, value, logit, empty_row, last_key = loop.args
    programs = w.share_out((batch, ()), (head, ()), (m, (rows, 1)))
    for var, tile in ((c_query, (1, depth)), (c_key, (depth, 1)), (d, (1, width))):
        w.bind_tile(var, tile)

    def matrix(stem: str, scalar: Scalar, summed: Var, tile: Tile) -> Term:
        return w.whole(stem, w.filled(scalar, summed, 0, narrow=True), tile)

    left = matrix("query", query, c_query, (rows, depth))
    w.line(f"peak = tl.full([{rows}], {_LOWEST}, tl.float32)")
    w.line(f"mass = tl.zeros([{rows}], tl.float32)")
    w.line(f"total = tl.zeros([{rows}, {width}], tl.float32)")
    step = Var("step", ceildiv(n.extent, keys))
    steps: object = w.index(step.extent)
    if isinstance(last_key, Position) and m in last_key.free:  # Later keys are masked for all rows.
        steps = f"tl.minimum((tl.max({w.index(last_key.dim)}) + {keys}) // {keys}, {steps})"
    with w.loop(step, 0, steps) as which:
        w.bind_tile(n, (1, keys), which)
        w.bind_tile(n_value, (keys, 1), which)
        w.line(f"products = tl.dot({left}, {matrix('key', key, c_key, (depth, keys))}, {EXACT})")
        score = next(part for part in walk(logit) if isinstance(part, Score))
        w.define(score, Term("products", w.level, (rows, keys)))
        w.line(f"scores = {w.filled(logit, n, float('-inf'))}")
        w.line("new_peak = tl.maximum(peak, tl.max(scores, 1))")
        w.line(f"shift = tl.where(new_peak == {_LOWEST}, 0.0, new_peak)")
        w.line("weights = tl.exp(scores - shift[:, None])")
        w.line("decay = tl.exp(peak - shift)")
        w.line("mass = mass * decay + tl.sum(weights, 1)")
        w.line("peak = new_peak")
        right = matrix("value", value, n_value, (keys, width))
        w.line("total = total * decay[:, None]")
        w.line(f"total = tl.dot(weights.to({right}.dtype), {right}, total, {EXACT})")
    w.line(f"total = tl.where(mass[:, None] == 0, {w.value(empty_row)}, total / mass[:, None])")
    w.define(loop, Term("total", 0, (rows, width)))
    for store in nest.stores:
        w.store(store, [m, d])
    return programs
