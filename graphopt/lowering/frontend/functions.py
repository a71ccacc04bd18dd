"""Lowers an operator that has no kernel through the function that ONNX defines it by."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.dtypes import KERNEL_TYPES
from graphopt.ir.io.serialize import node_to_proto
from graphopt.ir.nodes import schema_of, walk

_DOMAIN = "graphopt.expanded"
_NEVER_WORTH_IT = frozenset({"Bernoulli", "Range", "SequenceMap"})
"""Their bodies hold nothing that a kernel could do."""


def call_definition(model: ir.Model, facts: Facts, node: ir.Node) -> bool:
    """Turns `node` into a call of a local function, which the optimizer then inlines."""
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
