"""Flash attention. The softmax is kept as a running maximum and sum, and no score is stored.

The anchor's operands are the query, the key, the value, the masked score, what a row that is masked
throughout gives, and the last key that a query sees.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from graphopt.ir.symbolic.dims import ceildiv
from graphopt.ir.symbolic.polynomial import Dim, ceil_div
from graphopt.lowering.emit.indices import Tile
from graphopt.lowering.emit.source import Term
from graphopt.lowering.emit.writer import Writer
from graphopt.lowering.loop_ir.expressions import Position, Scalar, Score, walk
from graphopt.lowering.loop_ir.indexing import Var, extents
from graphopt.lowering.loop_ir.tensors import Group
from graphopt.lowering.templates.common.matrix import (
    EXACT,
    MatrixProblem,
    multiply_add_words,
    operand_traits,
)
from graphopt.lowering.templates.common.modelled import Modelled
from graphopt.lowering.templates.common.problem import Size
from graphopt.lowering.templates.common.roofline import Footprint, Work
from graphopt.lowering.templates.common.template import Tensors
from graphopt.lowering.templates.common.tiling import ADDRESSING_REGISTERS, MATRIX_TILE, covering
from graphopt.plan.tiles import Tiles
from graphopt.rocm.gpus import Gpu

_LOWEST = 'float("-inf")'
_SOFTMAX_OPERATIONS = 16


@dataclass(frozen=True)
class AttentionProblem(MatrixProblem):
    heads: Size
    """This counts those of the whole batch."""
    queries: Size
    keys: Size
    depth: Size
    width: Size
    """A value has this many elements, and a query or a key has `depth`."""

    @property
    def measure(self) -> Size:
        return self.heads if isinstance(self.queries, int) else self.queries

    @property
    def flops(self) -> Size:
        return 2 * self.heads * self.queries * self.keys * (self.depth + self.width)

    @property
    def head_tiles(self) -> tuple[int, int]:
        """A whole head is one tile."""
        return covering(self.depth, least=MATRIX_TILE), covering(self.width, least=MATRIX_TILE)


class Attention(Modelled[AttentionProblem]):
    name = "attention"

    def matches(self, group: Group) -> bool:
        return group.has_anchor("attention")

    def problem(self, nest: Group, tensors: Tensors) -> AttentionProblem:
        batch, queries, heads, width = extents(nest.outer)
        keys, _, depth, _ = extents(nest.loops[0].over)
        traits = operand_traits(nest, tensors, nest.loops, 3)
        return AttentionProblem(batch * heads, queries, keys, depth, width, **traits)

    def tilings(self, problem: AttentionProblem, gpu: Gpu) -> Iterator[Tiles]:
        for m, n, waves in itertools.product((128, 64, 32, 16), (64, 32, 16, 128), (4, 2, 1)):
            m, n = covering(problem.queries, m, MATRIX_TILE), covering(problem.keys, n, MATRIX_TILE)
            if waves >= min(m // MATRIX_TILE, 4):
                yield Tiles(m, n, waves=waves)

    def footprint(self, problem: AttentionProblem, tiles: Tiles, gpu: Gpu) -> Footprint:
        (m, n), (depth, width), lanes = tiles[:2], problem.head_tiles, tiles.waves * gpu.wave_size
        kept, staged = m * (width + 2 * n), problem.staged_words((m * depth, n * depth, n * width))
        if not problem.has_instruction(gpu):
            staged += multiply_add_words(kept, max(depth, n), lanes)
        lds_bytes = (m * max(depth, n) + n * max(depth, width)) * problem.element_bytes
        return Footprint(ADDRESSING_REGISTERS + int((kept + staged) / lanes), lds_bytes)

    def work(self, problem: AttentionProblem, tiles: Tiles) -> Work:
        (m, n), (depth, width), (_, keys, values) = tiles[:2], problem.head_tiles, problem.loads
        return Work(
            programs=problem.heads * ceil_div(problem.queries, m),
            trips=ceil_div(problem.keys, n),
            loaded=n * (depth * keys + width * values) * problem.element_bytes,
            operations=m * n * _SOFTMAX_OPERATIONS + n * depth * problem.operations,
            waves=min(tiles.waves, m // MATRIX_TILE),
            flops=2 * m * n * (depth + width),
        )

    def emit(self, w: Writer, nest: Group, problem: AttentionProblem, tiles: Tiles) -> Dim:
        (batch, m, head, d), (loop,) = nest.outer, nest.loops
        (rows, keys), (depth, width) = tiles[:2], problem.head_tiles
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
        if (
            isinstance(last_key, Position) and m in last_key.free
        ):  # Later keys are masked for all rows.
            steps = f"tl.minimum((tl.max({w.index(last_key.dim)}) + {keys}) // {keys}, {steps})"
        with w.loop(step, 0, steps) as which:
            w.bind_tile(n, (1, keys), which)
            w.bind_tile(n_value, (keys, 1), which)
            w.line(
                f"products = tl.dot({left}, {matrix('key', key, c_key, (depth, keys))}, {EXACT})"
            )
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


ATTENTION = Attention()
