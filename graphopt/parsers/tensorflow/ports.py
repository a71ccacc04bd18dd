"""Decides a graph's inputs and outputs, from its signature, its structure and the user's wishes."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from graphopt.errors import GraphoptError, listing, quote
from graphopt.parsers.tensorflow.graph import Node, Ref
from graphopt.parsers.tensorflow.state import WRITES_VARIABLE
from graphopt.parsers.tensorflow.tables import FILLS_TABLE

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_NEVER_OUTPUTS = ("Assert", "NoOp", "PrintV2", "SaveV2", "MergeV2Checkpoints", *FILLS_TABLE)
_RATHER_NOT_OUTPUTS = ("Const", *PLACEHOLDERS)


@dataclass
class Ports:
    """Ports go by the names that the ONNX model gives them."""

    inputs: dict[str, Ref] = field(default_factory=dict)
    outputs: dict[str, Ref] = field(default_factory=dict)

    def find(self, nodes: dict[str, Node], name: str) -> tuple[str, Ref]:
        known = self.inputs | self.outputs
        if name in known:
            return name, known[name]
        if (ref := Ref.parse(name)).node not in nodes:
            close = difflib.get_close_matches(name, [*known, *nodes], n=1)
            hint = f"; did you mean {quote(close[0])}?" if close else ""
            raise GraphoptError(f"there is no tensor named {quote(name)}{hint}")
        return str(ref), ref


def serving_graph(saved_model: Any) -> Any:
    graphs = list(saved_model.meta_graphs)
    serving = [graph for graph in graphs if "serve" in graph.meta_info_def.tags]
    if not serving and len(graphs) != 1:
        raise GraphoptError("the SavedModel has no graph with the tag 'serve'")
    return min(serving or graphs, key=lambda graph: len(graph.meta_info_def.tags))


def signature_ports(meta_graph: Any, name: str | None) -> Ports:
    """The ports are empty if the SavedModel has no signature at all."""
    found = {x.key: x.value for x in meta_graph.signature_def if not x.key.startswith("__")}
    if name is None and len(found) < 2:
        name = next(iter(found), None)
        if name is None:
            return Ports()
    if (name := name or "serving_default") not in found:
        others = listing(list(map(quote, sorted(found)))) or "none"
        raise GraphoptError(f"there is no signature {quote(name)}; --signature may be {others}")
    sides = [
        sorted(side, key=lambda x: x.key) for side in (found[name].inputs, found[name].outputs)
    ]
    for port in (port for side in sides for port in side if not port.value.name):
        raise GraphoptError(f"{quote(port.key)} of the signature is a sparse or ragged tensor")
    return Ports(*({port.key: Ref.parse(port.value.name) for port in side} for side in sides))


def unread_nodes(
    nodes: dict[str, Node], inner: Collection[str], unused: Collection[str]
) -> list[str]:
    """`inner` nodes exist only in a loop or a branch. `unused` are what loops leave behind."""
    trainers = [
        str(node)
        for node in nodes.values()
        if "Apply" in node.op and WRITES_VARIABLE.fullmatch(node.op)
    ]
    if trainers:
        raise GraphoptError(
            f"it is a training graph, with {trainers[0]}; freeze it or export a SavedModel for "
            "inference, or name the tensors that you want with --outputs"
        )
    read = {ref.node for node in nodes.values() for ref in node.inputs}
    ordered = {name for node in nodes.values() for name in node.controls}
    ends = [x for x in nodes.values() if x.name not in read and x.name not in inner]
    ends = [node for node in ends if node.op not in _NEVER_OUTPUTS]

    def doubt(node: Node) -> tuple[bool, ...]:
        return node.op in _RATHER_NOT_OUTPUTS, node.name in unused, node.name in ordered

    if not ends:
        raise GraphoptError("the graph has no outputs")
    least = min(map(doubt, ends))
    return [node.name for node in ends if doubt(node) == least]
