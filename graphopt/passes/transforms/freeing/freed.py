"""Makes a graph take other sizes where its inputs had fixed ones, or names the node that cannot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphopt.errors import listing, quote
from graphopt.inference import new_analysis
from graphopt.ir.analysis import forms
from graphopt.ir.analysis.engine import Analysis
from graphopt.ir.building.editing import Names, unlist_legacy_weights
from graphopt.ir.building.factory import NodeFactory
from graphopt.ir.nodes import attr, describe, made_by, op_of, optional, reads, subgraphs, walk
from graphopt.ir.symbolic.dims import Symbol
from graphopt.ir.symbolic.polynomial import Atom, substitute, symbols_of
from graphopt.passes.transforms.freeing.search import Pinned, Search


class _Axis(NamedTuple):
    input: ir.Value
    axis: int
    old: int

    def __str__(self) -> str:
        return f"axis {self.axis} of input {quote(self.input.name)}"


def free_written_sizes(model: ir.Model, old: Mapping[ir.Value, ir.Shape | None]) -> list[str]:
    """`old` has the shapes that the inputs had. Returns a warning for each size that stays."""
    changed, warnings = _changed_axes(old), []
    given = {axis.input: axis.input.shape for axes in changed.values() for axis in axes}
    pinned: set[Atom] = set()
    while len(pinned) < len(changed):
        freed: dict[Atom, int] = {x: axes[0].old for x, axes in changed.items() if x not in pinned}
        sizes = {value: list(shape or ()) for value, shape in given.items()}
        for atom, axes in changed.items():
            for value, axis, size in axes:
                sizes[value][axis] = size if atom in pinned else ir.SymbolicDim(atom.name)
        for value in given:
            value.shape = ir.Shape(sizes[value])
        try:
            suspects = _rewrite(model, freed)
        except Pinned as failure:
            pinned |= failure.symbols
            warnings.append(_warning(failure.node, "holds", failure.symbols, changed))
        else:
            warnings += [_warning(node, "may hold", atoms, changed) for node, atoms in suspects[:1]]
            break
    for value, shape in given.items():
        value.shape = shape
    return warnings


def _changed_axes(old: Mapping[ir.Value, ir.Shape | None]) -> dict[Symbol, list[_Axis]]:
    """Axes share a symbol if they had one size, and are given one name or one number."""
    changed: dict[Symbol, list[_Axis]] = {}
    names: dict[str, int] = {}
    for value, shape in old.items():
        for axis, (before, now) in enumerate(zip(shape or (), value.shape or ())):
            if isinstance(before, int) and before > 0 and now != before:
                name = None if isinstance(now, int) else now.value
                if name is None or names.setdefault(name, before) != before:
                    name = f"{before} to {now if isinstance(now, int) else (value.name, axis)}"
                changed.setdefault(Symbol(name), []).append(_Axis(value, axis, before))
    return changed


def _rewrite(model: ir.Model, freed: Mapping[Atom, int]) -> list[tuple[ir.Node, frozenset[Atom]]]:
    facts = new_analysis(model)
    search = Search(model.graph, facts, freed)
    plan = search.plan()
    suspects = list(_suspects(model, facts, freed))
    if plan:
        unlist_legacy_weights(model)
    b = NodeFactory(model, facts, Names(model))
    for node, edits in plan.items():
        b.node = node
        for edit in edits:
            node.replace_input_with(edit.input, edit.apply(b, search.sources))
        model.graph.insert_before(node, b.new_nodes)
        b.new_nodes = []
    return suspects


def _suspects(
    model: ir.Model, facts: Analysis, freed: Mapping[Atom, int]
) -> Iterator[tuple[ir.Node, frozenset[Atom]]]:
    """Yields the nodes that have an old size in them, though nothing shows that it is that size."""
    reached = {x for x in model.graph.inputs if symbols_of(*facts.shape(x) or ()) & freed.keys()}
    for node in model.graph:
        if reached.isdisjoint(reads(node)):
            continue
        reached.update(node.outputs)
        function = model.functions.get(node.op_identifier())
        bodies = [function.graph] if function else subgraphs(node)
        for inner in (node, *(x for body in bodies for x in walk(body))):
            shape = facts.shape(optional(inner, 0))
            if op_of(inner) == "Reshape" and shape is None:
                sizes = _written(facts, optional(inner, 1))
                if atoms := frozenset(atom for atom, size in freed.items() if size in sizes):
                    yield inner, atoms
            elif op_of(inner) == "Slice" and shape and inner not in facts.invalid:
                for axis, cut in (forms.slice_cuts(facts, inner) or {}).items():
                    atoms = symbols_of(shape[axis]).intersection(freed)
                    if atoms and cut == (0, substitute(shape[axis], freed), 1):
                        yield inner, atoms


def _written(facts: Analysis, target: ir.Value | None) -> list[int]:
    """Nothing is inferred inside a function, so its constants are read here."""
    if (sizes := facts.ints(target)) is not None:
        return list(sizes)
    constant = made_by(target, "Constant")
    tensor = constant and attr(constant, "value")
    listed = attr(constant, "value_ints") if constant else None
    return tensor.numpy().reshape(-1).tolist() if tensor else list(listed or ())


def _warning(
    node: ir.Node, verb: str, atoms: frozenset[Atom], changed: Mapping[Symbol, list[_Axis]]
) -> str:
    places = [f"{axes[0]} at {axes[0].old}" for atom, axes in changed.items() if atom in atoms]
    return f"{describe(node)} {verb} {listing(places)}, so other sizes may fail or be wrong"
