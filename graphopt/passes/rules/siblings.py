"""What several readers of one value each do is done once, for all of them."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphopt.ir.analysis import forms
from graphopt.ir.analysis.facts import all_ints
from graphopt.ir.building import spelling
from graphopt.ir.io.weights import Tensor, derive, dims_of
from graphopt.ir.nodes import attr, only_user, op_of, operand, use_count
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import Decline, Exactness, Outcome, Phase, rule
from graphopt.passes.patterns.arithmetic import constant_last

_MOST_SIBLINGS = 64
_MANY_ROWS = 1024


class _Projection(NamedTuple):
    weights: Tensor
    bias: Tensor | None
    result: ir.Value


@rule("MatMul", exactness=Exactness.ROUNDING, phase=Phase.FINISH)
def merge_projections(b: Builder, x: ir.Value, _: ir.Value) -> Outcome:
    """x @ A + a, x @ B + b, ... are the pieces of x @ [A B ...] + [a b ...]."""
    rank = b.rank(x)
    if not rank or _projection(b, b.node, x) is None or use_count(x) > _MOST_SIBLINGS:
        return None
    parts = [part for node in x.consumers() if (part := _projection(b, node, x))]
    if len(parts) < 2:
        return None
    for_kernels = b.policy.target.generates_kernels
    biases = sum(part.bias is not None for part in parts)
    if not for_kernels and len(parts) + biases <= 2 + bool(biases):
        return Decline("with the Split, it would take as many nodes")
    if not for_kernels and _static_rows(b, x) >= _MANY_ROWS:
        return Decline("the products are large enough that the Split's copy would cost more")
    dtype, depth = parts[0].weights.dtype, dims_of(parts[0].weights)[0]
    widths = [dims_of(part.weights)[1] for part in parts]
    if for_kernels and len(widths) == 2 and len(set(widths)) == 1:
        return Decline("one kernel computes both, and can combine them before it stores anything")
    joined = derive(
        lambda *blocks: np.concatenate(blocks, 1),
        [part.weights for part in parts],
        dtype,
        (depth, sum(widths)),
    )
    result = b.MatMul(x, b.weight(joined, operand(b.node, 1).name))
    if biases:  # Adding -0 changes nothing, not even the sign of a zero.
        pieces = [
            np.full(n, -0.0) if p.bias is None else p.bias.numpy() for p, n in zip(parts, widths)
        ]
        result = b.Add(result, b.constant(np.concatenate(pieces, dtype=np.float64), dtype))
    outputs = spelling.split(b, result, rank - 1, widths)
    return {part.result: output for part, output in zip(parts, outputs)}


def _static_rows(b: Builder, x: ir.Value) -> int:
    return math.prod(size for size in (b.shape(x) or ())[:-1] if isinstance(size, int))


def _projection(b: Builder, node: ir.Node, x: ir.Value) -> _Projection | None:
    if op_of(node) != "MatMul" or node.inputs[0] is not x or not b.is_ahead(node):
        return None
    matrix, result = node.inputs[1], node.outputs[0]
    weights, shape = b.facts.tensor(matrix), b.shape(x)
    if weights is None or not b.may_alter(matrix) or not b.facts.is_float(matrix) or not shape:
        return None
    if len(weights.shape) != 2 or not weights.size or weights.shape[0] != shape[-1]:
        return None
    add = only_user(result)
    found = add and op_of(add) == "Add" and b.is_ahead(add) and constant_last(b.facts, add)
    if add and found and b.shape(found[1]) == dims_of(weights)[1:]:
        return _Projection(weights, b.facts.tensor(found[1]), add.outputs[0])
    return _Projection(weights, None, result)


@rule("Split", phase=Phase.FINISH)
def reshape_before_split(b: Builder, x: ir.Value, *_: ir.Value | None) -> Outcome:
    """Pieces of the last axis that are each cut into heads of one size are cut before the Split."""
    readers, shape = _readers(b, "Reshape"), b.shape(x)
    if not readers or not shape or attr(b.node, "axis", 0) not in (-1, len(shape) - 1):
        return None
    shapes = [b.shape(node.outputs[0]) or () for node in readers]
    tails = [all_ints(found[len(shape) - 1 :]) or () for found in shapes]
    if any(found[:-2] != shape[:-1] or len(tail) != 2 for found, tail in zip(shapes, tails)):
        return None
    if len({size for _, size in tails}) > 1 or not all(map(all, tails)):
        return Decline("the heads differ in size")
    counts = [count for count, _ in tails]
    whole = b.Reshape(x, b.constant([0] * (len(shape) - 1) + [sum(counts), tails[0][1]]))
    pieces = spelling.split(b, whole, len(shape) - 1, counts)
    return {node.outputs[0]: piece for node, piece in zip(readers, pieces)}


@rule("Split", phase=Phase.FINISH)
def transpose_before_split(b: Builder, x: ir.Value, *_: ir.Value | None) -> Outcome:
    """A Transpose that most pieces of a Split go through is done once, before the Split."""
    readers, sizes = _readers(b, "Transpose"), all_ints(forms.split_sizes(b.facts, b.node))
    perms = [perm for node in readers if (perm := forms.permutation(b.facts, node))]
    if not sizes or len(perms) != len(sizes):
        return None
    common, count = Counter(perms).most_common(1)[0]
    if count < 2:
        return Decline("the pieces are each transposed differently")
    if _moves_data(b, x, common) and not any(_moves_data(b, y, common) for y in b.node.outputs):
        return Decline("only the whole tensor's Transpose would move data")
    axis = common.index(attr(b.node, "axis", 0) % len(common))
    pieces = spelling.split(b, b.Transpose(x, perm=common), axis, sizes)
    return {
        node.outputs[0]: piece
        if perm == common
        else b.Transpose(piece, perm=list(map(common.index, perm)))
        for node, perm, piece in zip(readers, perms, pieces)
    }


def _moves_data(b: Builder, x: ir.Value, perm: tuple[int, ...]) -> bool:
    shape = b.shape(x)
    order = [axis for axis in perm if shape is None or shape[axis] != 1]
    return order != sorted(order)


def _readers(b: Builder, op: str) -> list[ir.Node]:
    """Returns the one reader of each piece of the Split at hand, if they are all `op`."""
    readers = [only_user(piece) for piece in b.node.outputs]
    for node, piece in zip(readers, b.node.outputs):
        if node is None or op_of(node) != op or node.inputs[0] is not piece or not b.is_ahead(node):
            return []
    return [node for node in readers if node] if len(readers) > 1 else []
