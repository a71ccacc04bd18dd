"""Converts a model to another opset. What cannot be spelled there is refused by name."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from graphopt.errors import GraphoptError, UnsupportedError, listing, quote
from graphopt.ir.facts import Facts
from graphopt.ir.nodes import (
    attr,
    describe,
    schema_of,
    subgraphs,
)
from graphopt.ir.validation import OLDEST_OPSET
from graphopt.passes.builder import Builder
from graphopt.passes.editing import detach, take_over
from graphopt.passes.opsets.adapters import ADAPTERS, Refusal, known

# Changes of meaning that have no adapter.
_BARRIERS = {"OneHot": 11, "Scan": 9}


def convert_opset(old: Facts, b: Builder) -> None:
    """`old` holds the model's facts at its own opset; `b` builds at the new one."""
    model, refusals = b.model, []
    for function in model.functions.values():
        if function.opset_imports.get("", b.opset) != b.opset:
            refusals.append(f"function {quote(function.name)} (it could not be inlined)")

    def convert(graph: ir.Graph) -> None:
        for node in list(graph):
            for body in subgraphs(node):
                convert(body)
            if not node.domain and node.op_identifier() not in model.functions:
                try:
                    _convert_node(old, b, node)
                except Refusal as refusal:
                    refusals.append(f"{describe(node)} ({refusal})")

    b.table.update(old.table)
    convert(model.graph)
    if refusals:
        raise UnsupportedError(f"cannot convert to opset {b.opset}: {listing(refusals, most=5)}")
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", b.opset)])
    model.ir_version = max(model.ir_version, needed) if b.opset > old.opset else max(needed, 4)


def require_convertible(opset: int) -> None:
    if not OLDEST_OPSET <= opset <= (newest := onnx.defs.onnx_opset_version()):
        raise GraphoptError(f"the opset must be from {OLDEST_OPSET} to {newest}, not {opset}")


def _convert_node(old: Facts, b: Builder, node: ir.Node) -> None:
    def crosses(*versions: int) -> bool:
        return any((old.opset < version) != (b.opset < version) for version in versions)

    if crosses(_BARRIERS.get(node.op_type, 0)) and not _is_plain_one_hot(node):
        raise Refusal(f"its meaning changed in opset {_BARRIERS[node.op_type]}")
    versions, adapter = ADAPTERS.get(node.op_type, ((), None))
    if adapter is None or not crosses(*versions):
        _fit_schema(old, b, node)
        return
    b.node, b.new_nodes = node, []
    results = adapter(old, b, node)
    for made in b.new_nodes:
        _fit_schema(b, b, made)
    b.graph.insert_before(node, b.new_nodes)
    for before, after in zip(node.outputs, [results] if isinstance(results, ir.Value) else results):
        old.table[after] = b.table[after] = old[before]
        take_over(before, after, name=True)
    b.new_nodes[-1].name, b.new_nodes = node.name, []
    b.graph.remove(node)
    detach(node)


def _is_plain_one_hot(node: ir.Node) -> bool:
    """Only negative indices changed their meaning, and an ArgMax gives none."""
    source = node.inputs[0].producer() if node.op_type == "OneHot" and node.inputs[0] else None
    return source is not None and source.op_type in ("ArgMax", "ArgMin")


def _fit_schema(old: Facts, b: Builder, node: ir.Node) -> None:
    """Drop the attributes that the new schema lacks, if they were at their defaults."""
    before: Any = schema_of(node.op_type, old.opset)
    after: Any = schema_of(node.op_type, b.opset)
    if before is None or after is None or after.deprecated:
        raise Refusal("the operator does not exist there")
    for name in set(node.attributes) - set(after.attributes):
        default = before.attributes[name].default_value if name in before.attributes else None
        expected = onnx.helper.get_attribute_value(default) if default and default.type else None
        found = attr(node, name)
        neutral = name == "dilations" and set(found) == {1}
        if not neutral and found != (
            expected.decode() if isinstance(expected, bytes) else expected
        ):
            raise Refusal(f"attribute {quote(name)} does not exist there")
        del node.attributes[name]
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    if (
        not after.min_input <= len(node.inputs) <= after.max_input
        or len(node.outputs) > after.max_output
    ):
        raise Refusal("it has other inputs or outputs there")
    allowed = {c.type_param_str: c.allowed_type_strs for c in after.type_constraints}
    for values, formals in ((node.inputs, after.inputs), (node.outputs, after.outputs)):
        for value, formal in zip(values, formals):
            dtype = old.dtype(value)
            if dtype and f"tensor({dtype.name.lower()})" not in allowed.get(
                formal.type_str, [formal.type_str]
            ):
                raise Refusal(f"it does not take {dtype.name} there")
    if b.opset < 11 <= old.opset and attr(node, "axis", 0) < 0 and node.op_type != "OneHot":
        rank = known(old.rank(node.inputs[0]), "the rank")
        node.attributes.add(ir.AttrInt64("axis", attr(node, "axis") + rank))
    if b.opset < 29 <= old.opset and node.op_type == "Gemm" and old.rank(node.inputs[0]) != 2:
        raise Refusal("it takes only matrices there")
