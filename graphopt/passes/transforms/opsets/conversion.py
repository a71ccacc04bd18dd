"""Converts a model to another opset. What cannot be spelled there is refused by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from graphopt.composites import composite_of
from graphopt.errors import GraphoptError, UnsupportedError, listing, quote
from graphopt.inference import new_analysis
from graphopt.ir.analysis.facts import Facts
from graphopt.ir.building.factory import NodeFactory, Refusal, known
from graphopt.ir.nodes import (
    COMPOSITE_DOMAIN,
    attr,
    describe,
    opset_of,
    schema_of,
    subgraphs,
)
from graphopt.ir.validation import OLDEST_OPSET
from graphopt.passes.engine.options import Options
from graphopt.passes.engine.passes import Context, model_pass
from graphopt.passes.transforms.cleanup import remove_unused_functions
from graphopt.passes.transforms.opsets.adapters import ADAPTERS

# Changes of meaning that have no adapter.
_BARRIERS = {"OneHot": 11, "Scan": 9}


def changes_opset(model: ir.Model, options: Options) -> bool:
    return options.opset not in (None, opset_of(model))


@model_pass(changes_opset)
def convert_opset(model: ir.Model, context: Context) -> None:
    """A composite whose spelling ends on the way becomes canonical, for `legalize` to spell."""
    assert context.options.opset is not None
    remove_unused_functions(model)
    old, refusals = context.builder.facts, []
    model.opset_imports[""] = context.options.opset
    b = NodeFactory(model, new_analysis(model), context.builder.names)
    context.forget_facts()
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

    b.facts.table.update(old.table)
    convert(model.graph)
    if refusals:
        raise UnsupportedError(f"cannot convert to opset {b.opset}: {listing(refusals, most=5)}")
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", b.opset)])
    model.ir_version = max(model.ir_version, needed) if b.opset > old.opset else max(needed, 4)


def require_convertible(opset: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise GraphoptError(f"the opset must be from {OLDEST_OPSET} to {newest}, not {opset}")


def _convert_node(old: Facts, b: NodeFactory, node: ir.Node) -> None:
    def crosses(*versions: int) -> bool:
        return any((old.opset < version) != (b.opset < version) for version in versions)

    if crosses(_BARRIERS.get(node.op_type, 0)) and not _is_plain_one_hot(node):
        raise Refusal(f"its meaning changed in opset {_BARRIERS[node.op_type]}")
    b.node, b.new_nodes = node, []
    versions, adapter = ADAPTERS.get(node.op_type, ((), None))
    results = _made_canonical(old, b, node)
    if results is None and adapter is not None and crosses(*versions):
        results = adapter(old, b, node)
    if results is None:
        _fit_schema(old, b, node)
        return
    for made in (made for made in b.new_nodes if not made.domain):
        _fit_schema(b.facts, b, made)
    results = [results] if isinstance(results, ir.Value) else results
    old.table |= {after: old[before] for before, after in zip(node.outputs, results)}
    b.replace_node(results)


def _made_canonical(
    old: Facts, b: NodeFactory, node: ir.Node
) -> ir.Value | Sequence[ir.Value] | None:
    """Returns the canonical node's results, unless the node can stay or cannot be expanded."""
    if (composite := composite_of(node)) is None or composite.expand is None:
        return None
    before, after = (composite.standard_spelling(opset) for opset in (old.opset, b.opset))
    if before is after and after is not None and after.targets:
        return None
    # ONNX Runtime had some of these operators in ONNX's domain before ONNX did.
    found = before or after
    if found is None or found.read is None:
        return None
    return composite.make(b, found.read(b, node), COMPOSITE_DOMAIN)


def _is_plain_one_hot(node: ir.Node) -> bool:
    """Only negative indices changed their meaning, and an ArgMax gives none."""
    source = node.inputs[0].producer() if node.op_type == "OneHot" and node.inputs[0] else None
    return source is not None and source.op_type in ("ArgMax", "ArgMin")


def _fit_schema(old: Facts, b: NodeFactory, node: ir.Node) -> None:
    """Drops the attributes that the new schema lacks, if they were at their defaults."""
    before: Any = schema_of(node.op_type, old.opset)
    after: Any = schema_of(node.op_type, b.opset)
    if before is None or after is None or after.deprecated:
        raise Refusal("the operator does not exist there")
    for name in sorted(set(node.attributes) - set(after.attributes)):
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
