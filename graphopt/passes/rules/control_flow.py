"""Function calls and branches whose body is known, spliced into the graph around them."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.building.splicing import Splicer, inline_call
from graphopt.ir.nodes import attr, schema_of, walk
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import ANY_OP, Decline, Outcome, rule


@rule("If")
def constant_branch(b: Builder, condition: ir.Value) -> Outcome:
    """An If whose condition is known is its chosen branch."""
    known = b.facts.ints(condition)
    if known is None or len(known) != 1:
        return Decline("the condition is not known")
    branch = attr(b.node, "then_branch" if known[0] else "else_branch")
    if branch.inputs or len(branch.outputs) != len(b.node.outputs):
        return Decline("the branch does not match the node")
    return Splicer(b, {}, {}).splice(branch)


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
    return inline_call(b, function, b.node)


def _means_the_same(model: ir.Model, function: ir.Function, node: ir.Node) -> bool:
    theirs, ours = function.opset_imports.get(node.domain), model.opset_imports.get(node.domain)
    if theirs is None or theirs == ours or node.op_identifier() in model.functions:
        return True
    if ours is None:
        return bool(node.domain)
    old, new = (schema_of(node.op_type, version, node.domain) for version in (theirs, ours))
    return old is not None and new is not None and old.since_version == new.since_version
