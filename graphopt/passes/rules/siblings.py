"""Products that share an input become one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphopt.ir.nodes import only_user, op_of, operand
from graphopt.ir.weights import Tensor, derive, dims_of
from graphopt.passes import spelling
from graphopt.passes.builder import Builder
from graphopt.passes.matching import constant_last
from graphopt.passes.rule import Decline, Exactness, Outcome, Phase, rule

_MOST_SIBLINGS = 64


class _Projection(NamedTuple):
    weights: Tensor
    bias: Tensor | None
    result: ir.Value


@rule("MatMul", exactness=Exactness.ROUNDING, phase=Phase.FINISH)
def merge_projections(b: Builder, x: ir.Value, _: ir.Value) -> Outcome:
    """x @ A + a, x @ B + b, ... are the pieces of x @ [A B ...] + [a b ...]."""
    rank = b.rank(x)
    if not rank or _projection(b, b.node, x) is None or len(x.uses()) > _MOST_SIBLINGS:
        return None
    parts = [part for node in x.consumers() if (part := _projection(b, node, x))]
    if len(parts) < 2:
        return None
    biases = sum(part.bias is not None for part in parts)
    if b.options.target != "triton" and len(parts) + biases <= 2 + bool(biases):
        return Decline("with the Split, it would take as many nodes")
    dtype, depth = parts[0].weights.dtype, dims_of(parts[0].weights)[0]
    widths = [dims_of(part.weights)[1] for part in parts]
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


def _projection(b: Builder, node: ir.Node, x: ir.Value) -> _Projection | None:
    if op_of(node) != "MatMul" or node.inputs[0] is not x or not b.is_ahead(node):
        return None
    matrix, result = node.inputs[1], node.outputs[0]
    weights, shape = b.tensor(matrix), b.shape(x)
    if weights is None or not b.may_alter(matrix) or not b.is_float(matrix) or not shape:
        return None
    if len(weights.shape) != 2 or not weights.size or weights.shape[0] != shape[-1]:
        return None
    add = only_user(result)
    found = add and op_of(add) == "Add" and b.is_ahead(add) and constant_last(b, add)
    if add and found and b.shape(found[1]) == dims_of(weights)[1:]:
        return _Projection(weights, b.tensor(found[1]), add.outputs[0])
    return _Projection(weights, None, result)
