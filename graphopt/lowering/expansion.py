"""Lowers an operator that has no kernel through the function that ONNX defines it by."""

from __future__ import annotations

from itertools import starmap
from typing import Any

import onnx
import onnx_ir as ir

from graphopt.ir.dims import Symbol, minimum
from graphopt.ir.facts import Facts
from graphopt.ir.infer import analyze
from graphopt.ir.nodes import describe, schema_of, walk
from graphopt.ir.polynomial import Expr
from graphopt.ir.serialize import node_to_proto
from graphopt.lowering.graph import KERNEL_TYPES, LoweredGraph
from graphopt.lowering.plan import Guard
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.passes.trace import Trace

_DOMAIN = "graphopt.expanded"
_DEEPEST = 4
_NEVER_WORTH_IT = frozenset({"Bernoulli", "Range", "SequenceMap"})
"""Their bodies hold nothing that a kernel could do."""


def lower_with_expansion(model: ir.Model, trace: Trace | None = None) -> LoweredGraph:
    """Rewrites `model`. A body may itself use functions, so this takes a few rounds."""
    for depth in range(_DEEPEST + 1):
        optimize_in_place(model, Options(target="triton"), trace)
        facts = analyze(model)
        bounds = facts.rule_out_small_inputs()
        graph = LoweredGraph(facts, model.graph)
        graph.guards[:0] = starmap(_lower_bound, bounds.items())
        refused = list(graph.refusals) if depth < _DEEPEST else []
        if not sum(_make_call(model, graph.facts, node) for node in refused):
            break
    return graph


def _lower_bound(size: Symbol, node: ir.Node) -> Guard:
    free, least = Expr.of(size.at_least(0)), int(size.low)
    return Guard(
        minimum(free - least, 0), f"{describe(node)}: size {free} must be at least {least}"
    )


def _make_call(model: ir.Model, facts: Facts, node: ir.Node) -> bool:
    """Turn `node` into a call of a local function, which the optimizer then inlines."""
    schema = None if node.domain else schema_of(node.op_type, facts.opset)
    if schema is None or node.op_type in _NEVER_WORTH_IT or not _takes_kernel_types(facts, node):
        return False
    proto = _body(schema, facts, node)
    if proto is None or any(inner.domain for inner in proto.node):
        return False
    proto.domain, proto.name = _DOMAIN, f"{node.op_type}{len(model.functions)}"
    made = {name for inner in proto.node for name in inner.output}
    # A body leaves out the optional outputs that the node does not ask for.
    for name in (name for name in proto.output if name not in made):
        proto.node.add(op_type="Identity", input=proto.input[:1], output=[name])
    function = ir.serde.deserialize_function(proto)
    if any(inner.op_type == "Scan" for inner in walk(function.graph)):
        return False
    function.opset_imports[""] = facts.opset
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.name:
            node.attributes.add(ir.serde.deserialize_attribute(attribute.default_value))
    model.functions[function.identifier()] = function
    model.opset_imports[_DOMAIN] = 1
    node.domain, node.op_type = _DOMAIN, function.name
    return True


def _takes_kernel_types(facts: Facts, node: ir.Node) -> bool:
    given = [value for value in node.inputs if value is not None]
    return all(facts.dtype(v) in KERNEL_TYPES and facts.rank(v) is not None for v in given)


def _body(schema: Any, facts: Facts, node: ir.Node) -> onnx.FunctionProto | None:
    def newest(versions: list[int]) -> int | None:
        return max((version for version in versions if version <= facts.opset), default=None)

    if version := newest(schema.context_dependent_function_opset_versions):
        types = [_type_of(facts, value).SerializeToString() for value in node.inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node_to_proto(node).SerializeToString(), types
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            return None
    elif version := newest(schema.function_opset_versions):
        text = schema.get_function_with_opset_version(version)
    else:
        return None
    return onnx.FunctionProto.FromString(text) if text else None


def _type_of(facts: Facts, value: ir.Value | None) -> onnx.TypeProto:
    dtype, shape = facts.dtype(value), facts.shape(value)
    if dtype is None or shape is None:
        return onnx.TypeProto()
    sizes = [size if isinstance(size, int) else None for size in shape]
    return onnx.helper.make_tensor_type_proto(dtype, sizes)
