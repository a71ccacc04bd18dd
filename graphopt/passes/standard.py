"""Spells a graph's composites as standard operators, so that ONNX Runtime can judge it."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.errors import UnsupportedError
from graphopt.ir.extras import copy_model
from graphopt.ir.nodes import COMPOSITE_DOMAIN, is_random, operand, opset_of, optional, walk
from graphopt.passes import spelling
from graphopt.passes.builder import Builder
from graphopt.passes.opsets.conversion import convert_opset
from graphopt.passes.options import Options
from graphopt.passes.pipeline import prepare

_OPSET = 24
"""The one in which ONNX Runtime runs them all, but for the causal convolution."""


def with_standard_operators(model: ir.Model) -> ir.Model:
    """Values keep their names."""
    kinds = {node.op_type for node in model.graph if node.domain == COMPOSITE_DOMAIN}
    if not kinds:
        return model
    if (
        "CausalConvWithState" in kinds
        or opset_of(model) > _OPSET
        or any(map(is_random, walk(model.graph)))
    ):
        raise UnsupportedError("no opset in which ONNX Runtime runs this graph has its composites")
    model = copy_model(model)
    old = prepare(model, Options())
    old.infer_graph(model.graph)
    model.opset_imports[""] = _OPSET
    convert_opset(old, b := Builder(model, old.options, old.names))
    for node in [node for node in model.graph if node.domain == COMPOSITE_DOMAIN]:
        node.domain = ""
        if node.op_type == "Attention":
            _conform_attention(b, node)
    return model


def _conform_attention(b: Builder, node: ir.Node) -> None:
    node.attributes.pop("nan_rows", None)
    if (mask := optional(node, 3)) is None or (dtype := b.dtype(mask)) is None:
        return
    b.node, b.new_nodes = node, []
    if dtype.is_floating_point():  # ONNX Runtime takes the lowest number for -inf.
        mask = b.Mul(mask, b.constant(1 - float(dtype.eps) / 2, dtype))
    lengths = (spelling.size_along(b, operand(node, index), -2) for index in (0, 2))
    node.replace_input_with(3, b.Expand(mask, b.Concat(*lengths, axis=0)))
    b.graph.insert_before(node, b.new_nodes)
