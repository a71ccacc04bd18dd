"""Function calls and branches whose body is known, spliced into the graph around them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.ir.nodes import attr, schema_of, walk
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import ANY_OP, Decline, Outcome, rule

_Kind = ir.AttributeType


@rule("If")
def constant_branch(b: Builder, condition: ir.Value) -> Outcome:
    """An If whose condition is known is its chosen branch."""
    known = b.facts.ints(condition)
    if known is None or len(known) != 1:
        return Decline("the condition is not known")
    branch = attr(b.node, "then_branch" if known[0] else "else_branch")
    if branch.inputs or len(branch.outputs) != len(b.node.outputs):
        return Decline("the branch does not match the node")
    return _Splicer(b, {}, {}).splice(branch)


@rule(ANY_OP, when=lambda b: bool(b.model.functions))
def inline_function(b: Builder, *inputs: ir.Value | None) -> Outcome:
    """A call of a local function is the function's body, with the call's attributes filled in."""
    function = b.model.functions.get(b.node.op_identifier())
    if function is None:
        return None
    if not all(_means_the_same(b.model, function, node) for node in walk(function.graph)):
        return Decline("the body needs another version of an opset")
    for domain, version in function.opset_imports.items():
        b.model.opset_imports.setdefault(domain, version)
    defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
    arguments = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs))
    return _Splicer(b, arguments, defaults | dict(b.node.attributes)).splice(function.graph)


def _means_the_same(model: ir.Model, function: ir.Function, node: ir.Node) -> bool:
    theirs, ours = function.opset_imports.get(node.domain), model.opset_imports.get(node.domain)
    if theirs is None or theirs == ours or node.op_identifier() in model.functions:
        return True
    if ours is None:
        return bool(node.domain)
    old, new = (schema_of(node.op_type, version, node.domain) for version in (theirs, ours))
    return old is not None and new is not None and old.since_version == new.since_version


@dataclass
class _Splicer:
    """A splicer copies a body under fresh names.

    Values that it does not define stand for themselves.
    """

    b: Builder
    values: dict[ir.Value, ir.Value | None]
    attributes: Mapping[str, ir.Attr]

    def splice(self, body: ir.Graph) -> list[ir.Value | None]:
        for value in body.initializers.values():
            assert value.const_value is not None
            self.values[value] = self.b.weight(value.const_value, value.name)
        for node in body:
            self.b.adopt(self._node(node))
        return [self.values.get(value, value) for value in body.outputs]

    def _node(self, node: ir.Node) -> ir.Node:
        attributes = [self._attribute(attribute) for attribute in node.attributes.values()]
        return ir.Node(
            node.domain,
            node.op_type,
            [value and self.values.get(value, value) for value in node.inputs],
            [attribute for attribute in attributes if attribute is not None],
            overload=node.overload,
            outputs=[self._define(value) for value in node.outputs],
            name=self.b.names.fresh(node.name) if node.name else "",
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        name, source = attribute.name, attribute
        if attribute.ref_attr_name is not None:
            if attribute.ref_attr_name not in self.attributes:
                return None
            source = self.attributes[attribute.ref_attr_name]
        if source.type is _Kind.GRAPH:
            return ir.AttrGraph(name, self._graph(source.value))
        if source.type is _Kind.GRAPHS:
            return ir.AttrGraphs(name, [self._graph(graph) for graph in source.value])
        return ir.Attr(name, source.type, source.value)

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            self._define(value)
        nodes = [self._node(node) for node in graph]
        inputs, outputs, initializers = (
            [copy for value in group if (copy := self.values[value])]
            for group in (graph.inputs, graph.outputs, graph.initializers.values())
        )
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)

    def _define(self, value: ir.Value) -> ir.Value:
        name = self.b.names.fresh(value.name) if value.name else ""
        copy = ir.Value(name=name, type=value.type, const_value=value.const_value)
        if value.is_graph_input() or value.is_graph_output() or value.is_initializer():
            copy.shape = value.shape
        self.values[value] = copy
        return copy
