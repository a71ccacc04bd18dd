"""ONNX Runtime's quantized operators, and those that only `graphopt.ops` makes."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.forms import normalize_axis
from graphopt.ir.analysis.registry import Result, infers
from graphopt.ir.nodes import attr, optional
from graphopt.ir.symbolic.dims import maximum


@infers("com.microsoft.MatMulNBits")
def packed_matmul(facts: Facts, node: ir.Node) -> Result:
    a, columns = facts[node.inputs[0]], attr(node, "N")
    shape = (*a.shape[:-1], columns if isinstance(columns, int) else None) if a.shape else None
    return Result(a.dtype, shape)


@infers("com.microsoft.GatherBlockQuantized")
def packed_gather(facts: Facts, node: ir.Node) -> Result:
    table, picks, scales = (facts[optional(node, index)] for index in range(3))
    bits = attr(node, "bits", 4) if table.dtype == ir.DataType.UINT8 else 8
    if not table.shape or picks.shape is None or table.dtype is None or bits not in (2, 4, 8):
        return Result(scales.dtype)
    shape = (*table.shape[:-1], table.shape[-1] * (8 // bits))
    axis = normalize_axis(attr(node, "gather_axis", 0), len(shape))
    return Result(scales.dtype, (*shape[:axis], *picks.shape, *shape[axis + 1 :]))


@infers("EmbeddingBag")
def embedding_bag(facts: Facts, node: ir.Node) -> Result:
    (count,) = facts.shape(node.inputs[2]) or (0,)
    bags = maximum(count - attr(node, "include_last_offset", 0), 0)
    return Result(ir.DataType(attr(node, "dtype")), (bags, attr(node, "width")))


@infers("EmbeddingBagGradient")
def embedding_bag_gradient(facts: Facts, node: ir.Node) -> Result:
    table = facts[node.inputs[0]]
    return Result(table.dtype, table.shape)
