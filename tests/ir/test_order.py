import onnx
import pytest

import graphopt
from graphopt.parsers.onnx import read_proto
from tests.support import parse


def order(proto):
    return "".join(node.outputs[0].name for node in read_proto(proto).graph)


def test_sorting_moves_only_what_it_must():
    text = "(float x) => (d, e) { c = Neg(x) d = Add(a, c) b = Abs(x) a = Exp(x) e = Neg(b) }"
    assert order(parse(text)) == "cbade"


def test_captured_values_count_and_empty_names_do_not():
    proto = parse("""(float[2, 4] x, bool c) => (y) <float[4] s = {1, 2, 3, 4}> {
        y = If(c) <then_branch = t () => (r) { r = Neg(q) q = Abs(n) }, else_branch = e () => (r) { r = Abs(x) }>
        n, "", d = LayerNormalization(k, s, "")
        k = Clip(x, "", "") }""")
    assert order(proto) == "kny"
    branch = read_proto(proto).graph[2].attributes["then_branch"].value
    assert [node.op_type for node in branch] == ["Abs", "Neg"]


def test_a_long_reversed_chain_needs_no_recursion():
    proto = parse("(float v0) => (v5000) { v1 = Neg(v0) }")
    for index in range(5000, 1, -1):
        proto.graph.node.append(onnx.helper.make_node("Neg", [f"v{index - 1}"], [f"v{index}"]))
    assert order(proto) == "".join(f"v{index}" for index in range(1, 5001))


def test_a_cycle_is_reported_with_its_nodes_alone():
    text = "(float x) => (y) { [one] a = Add(x, b) [two] b = Neg(a) [after] y = Abs(b) }"
    with pytest.raises(graphopt.GraphoptError, match="cycle") as caught:
        read_proto(parse(text))
    assert "Add node 'one'" in str(caught.value)
    assert "Neg node 'two'" in str(caught.value)
    assert "after" not in str(caught.value)


def test_a_cycle_through_a_subgraph_is_found():
    text = """(bool c) => (y) { y = If(c) <then_branch = t () => (r) { r = Neg(y) },
        else_branch = e () => (r) { r = Neg(y) }> }"""
    with pytest.raises(graphopt.GraphoptError, match="cycle through If node producing 'y'"):
        read_proto(parse(text))
