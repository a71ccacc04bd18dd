"""The two ways in which the ranks of a sharded model exchange a tensor.

AllReduce gives every rank the sum of the ranks' tensors. AllGather gives every rank all of them,
stacked along a new first axis, whose size is the attribute `ranks`.
"""

from __future__ import annotations

import onnx_ir as ir

from graphopt.composites.common.composite import CANONICAL, Composite
from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.ops.network import like_input
from graphopt.ir.analysis.registry import Result
from graphopt.ir.nodes import attr


def _infer_stack(facts: Facts, node: ir.Node) -> Result:
    x = facts[node.inputs[0]]
    return Result(x.dtype, None if x.shape is None else (attr(node, "ranks"), *x.shape))


ALL_REDUCE = Composite("AllReduce", [CANONICAL], like_input)
ALL_GATHER = Composite("AllGather", [CANONICAL], _infer_stack)
