"""Reads ONNX Runtime's own operators as composites, where the result must not keep them."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.composites import READERS
from graphopt.composites.common.group_query import GROUP_QUERY, LENGTHS, PAST_KEY, head_size
from graphopt.composites.common.targets import TARGETS
from graphopt.inference import analyze
from graphopt.ir.building.editing import Names
from graphopt.ir.building.factory import NodeFactory, Refusal
from graphopt.ir.nodes import attr, op_of, walk
from graphopt.passes.engine.passes import Context, model_pass
from graphopt.passes.transforms.opsets.conversion import changes_opset

REFUSAL = "graphopt.refusal"
"""A node that could not be read has the reason under this key of its `meta`."""


@model_pass(
    lambda model, options: (
        TARGETS[options.target].generates_kernels or changes_opset(model, options)
    )
)
def read_foreign(model: ir.Model, context: Context) -> None:
    """Kernels need them all. A conversion needs only those that stand in ONNX's domain."""
    takes_all = context.target.generates_kernels
    nodes = [
        node
        for node in walk(model.graph)
        if op_of(node) in READERS
        and (takes_all or not node.domain)
        and node.op_identifier() not in model.functions
    ]
    if not nodes:
        return
    b = NodeFactory(model, analyze(model), Names(model))
    for node in nodes:
        b.node = node
        try:
            b.replace_node(READERS[op_of(node)](b, node))
        except Refusal as refusal:
            b.discard()
            node.meta[REFUSAL] = str(refusal)
    context.forget_facts()


def pin_head_sizes(model: ir.Model) -> None:
    """onnxruntime-genai names a cache's last size, though only one value of it can run."""
    nodes = [node for node in model.graph if op_of(node) == GROUP_QUERY]
    pasts = [
        (x, node)
        for node in nodes
        for x in node.inputs[PAST_KEY:LENGTHS]
        if x and x.is_graph_input()
    ]
    pasts = [(x, node) for x, node in pasts if x.shape and not isinstance(x.shape[-1], int)]
    facts = analyze(model) if pasts else None
    for past, node in pasts:
        size = facts and head_size(facts, node)
        if past.shape and isinstance(size, int) and not attr(node, "kv_cache_bit_width"):
            past.shape = ir.Shape([*past.shape[:-1], size])
