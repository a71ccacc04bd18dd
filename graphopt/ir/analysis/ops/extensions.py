"""The operators that only `graphopt.ops` makes."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.registry import Result, infers
from graphopt.ir.nodes import attr
from graphopt.ir.symbolic.dims import maximum


@infers("EmbeddingBag")
def embedding_bag(facts: Facts, node: ir.Node) -> Result:
    (count,) = facts.shape(node.inputs[2]) or (0,)
    bags = maximum(count - attr(node, "include_last_offset", 0), 0)
    return Result(ir.DataType(attr(node, "dtype")), (bags, attr(node, "width")))


@infers("EmbeddingBagGradient")
def embedding_bag_gradient(facts: Facts, node: ir.Node) -> Result:
    table = facts[node.inputs[0]]
    return Result(table.dtype, table.shape)
