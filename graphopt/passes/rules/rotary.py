"""Rotary position embedding: x * cos + rotate_half(x) * sin."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphopt.composites.common.heads import split_heads
from graphopt.composites.rotary import ROTARY
from graphopt.ir.analysis import forms
from graphopt.ir.analysis.facts import RESHAPES
from graphopt.ir.building import spelling
from graphopt.ir.nodes import attr, made_by, operand, present, use_count
from graphopt.ir.op_families import UNARY
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import Decline, Exactness, Outcome, Phase, rule
from graphopt.passes.patterns.arithmetic import both_orders, keeps_shape, sole
from graphopt.passes.patterns.heads import Heads
from graphopt.passes.rules.slices import static_range

_DEEPEST = 12
_MOST_EXAMINED = 1 << 24


@rule(
    "Add",
    exactness=Exactness.ROUNDING,
    phase=Phase.FUSE,
    when=lambda b: b.can_fuse(ROTARY),
)
def fuse_rotary(b: Builder, first: ir.Value, second: ir.Value) -> Outcome:
    """x * cos + [-x2, x1] * sin = RotaryEmbedding(x), where cos and sin repeat their first half."""
    found = _match(b, first, second)
    if found is None:
        return None
    x, *tables = found
    shape = b.shape(x)
    if shape is None or len(shape) != 4 or not isinstance(shape[1], int) or not b.computes_fused(x):
        return Decline("x is not floats of shape [batch, heads, length, size]")
    batch, heads, length, size = shape
    for table in tables:
        sizes = b.shape(table) or ()
        if (1,) * (4 - len(sizes)) + sizes not in [(n, 1, length, size) for n in (1, batch)]:
            return Decline("an angle may vary by head, or may not match x's batch and length")
        if not _repeats_its_half(b, table, 0):
            return Decline("the two halves of the angles may differ")
    split = Heads.of(b, x)
    operand_ = split.packed(b) if split.is_packable else x
    halves = [_cache(b, table, operand_) for table in tables]
    if not split.is_packable:
        return b.fused(ROTARY, x, *halves)
    return split_heads(b, b.fused(ROTARY, operand_, *halves, num_heads=heads), heads, size)


@rule("Mul", phase=Phase.FINISH)
def sign_into_factor(b: Builder, first: ir.Value, second: ir.Value) -> Outcome:
    """[-x, y] * s = [x, y] * (s * [-1, 1]), where s is constant or many products share it."""
    for joined, factor in both_orders(first, second):
        concat, shape = sole(joined, "Concat"), b.shape(joined)
        negations = [sole(part, "Neg") for part in concat.inputs] if concat else []
        if not concat or not shape or not any(negations) or not b.facts.is_float(joined):
            continue
        if attr(concat, "axis") not in (-1, len(shape) - 1):
            continue
        sizes = [(b.shape(part) or (None,))[-1] for part in concat.inputs]
        if not all(isinstance(size, int) for size in sizes):
            return Decline("the pieces have dynamic sizes")
        if b.facts.tensor(factor) is None and use_count(factor) < 2:
            return Decline("nothing else shares the factor")
        signs = b.constant(np.repeat([-1 if n else 1 for n in negations], sizes), b.dtype(joined))  # type: ignore[arg-type]
        if not keeps_shape(b.facts, factor, signs):
            return Decline("the signs would enlarge the factor")
        pieces = [node.inputs[0] if node else part for node, part in zip(negations, concat.inputs)]
        return b.Mul(b.like(concat, *pieces), b.Mul(factor, signs))
    return None


def _match(
    b: Builder, first: ir.Value, second: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    for straight, turned in both_orders(first, second):
        plain, crossed = sole(straight, "Mul"), sole(turned, "Mul")
        for rotated, sin in both_orders(*present(crossed)) if plain and crossed else ():
            assert plain is not None
            if (x := _unrotated(b, rotated)) is not None and x in plain.inputs:
                return x, operand(plain, 1 - plain.inputs.index(x)), sin
    return None


def _unrotated(b: Builder, value: ir.Value) -> ir.Value | None:
    """Returns x, if `value` is [-x2, x1] for the halves x1 and x2 of x's last axis."""
    concat, shape = sole(value, "Concat"), b.shape(value)
    negation = sole(concat.inputs[0], "Neg") if concat and len(concat.inputs) == 2 else None
    if (
        not concat
        or not negation
        or not shape
        or not isinstance(size := shape[-1], int)
        or size % 2
    ):
        return None
    front, back = _piece(b, operand(concat, 1)), _piece(b, operand(negation, 0))
    last, half = len(shape) - 1, size // 2
    if front is None or back is None or b.shape(front[0]) != shape or front[0] is not back[0]:
        return None
    return front[0] if (front[1], back[1]) == ((last, 0, half), (last, half, size)) else None


def _piece(b: Builder, value: ir.Value) -> tuple[ir.Value, tuple[int, int, int] | None] | None:
    """Returns the tensor that `value` is cut from, with the axis, the start and the end."""
    if node := made_by(value, "Slice"):
        return operand(node, 0), static_range(b, node)
    node, rank = made_by(value, "Split"), b.rank(value)
    sizes = forms.split_sizes(b.facts, node) if node and rank else None
    if not node or not rank or not sizes or not all(isinstance(size, int) for size in sizes):
        return None
    index = node.outputs.index(value)
    start, end = (sum(sizes[:count]) for count in (index, index + 1))
    return operand(node, 0), (attr(node, "axis", 0) % rank, start, end)  # type: ignore[return-value]


def _repeats_its_half(b: Builder, table: ir.Value, depth: int) -> bool:
    shape, node = b.shape(table), table.producer()
    if not shape or depth > _DEEPEST:
        return False
    if (tensor := b.facts.tensor(table)) is not None:
        if tensor.size > _MOST_EXAMINED:
            return False
        first, second = np.array_split(tensor.numpy(), 2, -1)
        return np.array_equal(first, second)
    if node and made_by(table, "Concat"):
        twice = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        return twice and attr(node, "axis") in (-1, len(shape) - 1)
    if node and made_by(table, "Mul"):
        source = next((x for x, y in both_orders(*present(node)) if b.scalar(y) is not None), None)
    elif node and made_by(table, "Gather"):
        along_last = attr(node, "axis", 0) in (-1, (b.rank(node.inputs[0]) or 0) - 1)
        source = None if along_last else node.inputs[0]
    elif node and made_by(table, "Slice"):
        cuts = forms.slice_cuts(b.facts, node)
        source = node.inputs[0] if cuts and len(shape) - 1 not in cuts else None
    else:
        source = (
            node.inputs[0] if node and made_by(table, "Cast", "Expand", *RESHAPES, *UNARY) else None
        )
    if source is None or (b.shape(source) or ())[-1:] != shape[-1:]:
        return False
    return _repeats_its_half(b, source, depth + 1)


def _cache(b: Builder, table: ir.Value, x: ir.Value) -> ir.Value:
    """Returns the table as the operator takes it: [batch, length, size / 2]."""
    shape = b.shape(table)
    assert shape is not None and isinstance(shape[-1], int)
    if len(shape) == 4:
        table = spelling.with_axes(b, "Squeeze", table, [1])
    half = spelling.slice_(b, table, {-1: (0, shape[-1] // 2, 1)})
    return b.Expand(half, b.Concat(spelling.size_along(b, x, 0), b.constant([1, 1]), axis=0))
