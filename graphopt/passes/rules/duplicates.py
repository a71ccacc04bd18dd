"""What has been computed once is not computed again."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import ANY_OP, Outcome, rule


@rule(ANY_OP)
def common_subexpression(b: Builder, *_: ir.Value | None) -> Outcome:
    """Two deterministic nodes with the same inputs and attributes are one. That holds for ONNX's
    operators, those of ai.onnx.ml, and those of ONNX Runtime's that are known not to be random.
    """
    twin = b.earlier.twin(b.node)
    return None if twin is None else twin.outputs


@rule(ANY_OP)
def same_sizes(b: Builder, *_: ir.Value | None) -> Outcome:
    """Two integer tensors with the same symbolic elements are one, however they were computed."""
    if len(b.node.outputs) != 1 or (elements := b.facts.dims(b.output)) is None:
        return None
    return b.earlier.holding(b.dtype(b.output), b.shape(b.output), elements)
