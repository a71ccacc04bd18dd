"""What must hold of a model after every pass."""

from graphopt.ir.nodes import defined_values, describe, present, subgraphs
from graphopt.ir.validation import validate


def assert_well_formed(model, when):
    """Each node is valid, and reads only values that are defined before it, under distinct names."""
    validate(model)
    _assert_defined(model.graph, set(), when)


def _assert_defined(graph, outer, when):
    names = [value.name for value in defined_values(graph) if value.name]
    assert len(names) == len(set(names)), f"{when}, two values share a name"
    defined = {*outer, *graph.inputs, *graph.initializers.values()}
    for node in graph:
        assert defined.issuperset(present(node)), (
            f"{when}, {describe(node)} reads what is not defined"
        )
        for body in subgraphs(node):
            _assert_defined(body, defined, when)
        defined.update(node.outputs)
    assert defined.issuperset(graph.outputs), f"{when}, an output is not defined"
