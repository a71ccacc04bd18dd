"""Changes to a model's inputs and outputs that the user asks for. They precede all rewriting."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphopt.errors import GraphoptError, listing, quote
from graphopt.ir.dims import declarable
from graphopt.ir.facts import Facts
from graphopt.ir.infer import analyze
from graphopt.ir.nodes import all_graphs, defined_values, describe, use_count
from graphopt.passes.cleanup import unlist_legacy_weights
from graphopt.passes.editing import remove_dead, take_over


@dataclass(frozen=True)
class Interface:
    input_shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.input_shapes or self.dims or self.inputs or self.outputs)

    def apply(self, model: ir.Model) -> ir.Model:
        if self.inputs or self.outputs:
            _cut(model, self.inputs, self.outputs)
        if self.input_shapes or self.dims:
            _reshape(model, self.input_shapes, self.dims)
        return model


def _cut(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    unlist_legacy_weights(model)
    graph, facts = model.graph, analyze(model)
    values = {value.name: value for value in defined_values(graph) if value.name}
    for name in (*inputs, *outputs):
        value = values.get(name) or _not_found("value", name, values)
        if not (value.is_graph_input() or value.is_graph_output()):
            _declare(value, facts)
        if value.type is None:
            raise GraphoptError(
                f"the type of {quote(name)} is not known, so the graph cannot end there"
            )
    if outputs:
        graph.outputs[:] = [values[name] for name in outputs]
    starts = []
    for name in dict.fromkeys(inputs):
        old = start = values[name]
        if not old.is_graph_input():
            start = ir.Value(name=f"{name} (cut off)")
            if old.is_initializer():
                del graph.initializers[name]
            graph.inputs.append(start)
            take_over(old, start, name=True)
        starts.append(start)
    remove_dead(graph, facts)
    needed = [value for value in graph.inputs if use_count(value) and value not in starts]
    if missing := [quote(value.name) for value in needed if inputs and not value.is_initializer()]:
        raise GraphoptError(
            f"the outputs also depend on {listing(missing)}; add that to the inputs"
        )
    graph.inputs[:] = starts + needed


def _reshape(
    model: ir.Model, shapes: Mapping[str, Sequence[int | str]], dims: Mapping[str, int]
) -> None:
    ports = {value.name or "": value for value in model.graph.inputs}
    invalid = set(analyze(model).invalid)
    for name, shape in shapes.items():
        value = ports.get(name) or _not_found("input", name, ports)
        if value.shape is not None and len(value.shape) != len(shape):
            raise GraphoptError(
                f"input {quote(name)} has rank {len(value.shape)}, not {len(shape)}"
            )
        value.shape = ir.Shape(
            size if isinstance(size, str) or size >= 0 else None for size in shape
        )
    names = {
        str(size) for v in ports.values() for size in v.shape or () if not isinstance(size, int)
    }
    for name, size in dims.items():
        if name not in names:
            _not_found("dimension", name, names - {"None"})
        if size < 0:
            raise GraphoptError(f"dimension {quote(name)} cannot be {size}")
    for value in ports.values():
        if value.shape is not None:
            value.shape = ir.Shape(
                s if isinstance(s, int) else dims.get(str(s), s) for s in value.shape
            )
    facts = analyze(model)
    for node, reason in facts.invalid.items():
        if node not in invalid and node.graph is model.graph:
            raise GraphoptError(f"{describe(node)} cannot take the given sizes: {reason}")
    for graph in all_graphs(model.graph):
        for value in defined_values(graph):
            if not value.is_initializer() and value not in ports.values():
                # What was declared may have held only for the old sizes.
                value.shape = value.shape and ir.Shape([None] * len(value.shape))
                _declare(value, facts)


def _declare(value: ir.Value, facts: Facts) -> None:
    dtype, shape, *_ = facts[value]
    if dtype is not None:
        value.type = ir.TensorType(dtype)
    if shape is not None:
        value.shape = ir.Shape(map(declarable, shape))


def _not_found(kind: str, name: str, known: Iterable[str]) -> ir.Value:
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    hint = (
        f"did you mean {quote(close[0])}?"
        if close
        else f"there are {listing(list(map(quote, names))) or 'none'}"
    )
    raise GraphoptError(f"there is no {kind} named {quote(name)}; {hint}")
