import dataclasses

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.accuracy.compare import USUAL, compare
from graphopt.accuracy.inputs.generated import InputSpec
from graphopt.accuracy.reference import Reference
from graphopt.parsers.onnx import read_proto
from graphopt.passes.rules import RULES
from graphopt.passes.transforms import cleanup
from tests.accuracy.support import amplifying
from tests.support import MODELS, assert_equivalent, operators, parse


def feeds(text, **weights):
    model = read_proto(parse(text, **weights))
    return [
        case.feed for case in Reference(None, model, USUAL).start(model, None, InputSpec()).cases()
    ]


def test_two_runs_have_different_sizes_and_different_dims_differ():
    first, second = (feed["x"].shape for feed in feeds("(float[N, H, W] x) => (y) { y = Neg(x) }"))
    assert len(set(first)) == 3
    assert all(a != b for a, b in zip(first, second))


def test_indices_stay_in_their_smallest_table_and_vary():
    text = """(int64[N, T] ids) => (a, b) <int64[1] flat = {-1}>
        { f = Reshape(ids, flat) c = Cast<to = 6>(f) a = Gather(small, c) b = Gather(large, ids) }"""
    values = np.concatenate(
        [feed["ids"].ravel() for feed in feeds(text, small=(9, 2), large=(500, 2))]
    )
    assert 0 <= values.min() < 3 < 5 < values.max() < 9


@pytest.mark.parametrize(
    "text",
    [
        "(float[A, B] x, float[C, D] v) => (y) { y = Add(x, v) }",
        "(float[N, past] x, float[N, new] v, float[N, total] mask) => (y) { c = Concat<axis = 1>(x, v) y = Add(c, mask) }",
        "(float[N, T] x) => (y) <int64[3] s = {0, -1, 32}> { y = Reshape(x, s) }",
        """(float[N, past] x, float[N, new] v, float[B, total] mask) => (y) <int64 zero = {0}, int64 one = {1}> {
            c = Concat<axis = 1>(x, v) s = Shape(c) n = Gather(s, one) r = Range(zero, n, one) y = Gather<axis = 1>(mask, r) }""",
        "(float[1, 1, T] x) => (y) { y = Conv(x, w) }",
        "(float[T] x) => (y) <int64[2] s = {-1, 16}> { y = Reshape(x, s) }",
        "(seq(float[N]) x, string[2] s) => (y, s) { y = ConcatFromSequence<axis = 0>(x) }",
    ],
)
def test_sizes_are_found_that_the_graph_accepts(text):
    assert len(feeds(text, w=(1, 1, 400))) == 2


def test_lengths_and_masks_are_plausible():
    (feed, _) = feeds(
        "(int64[N, T] attention_mask, int64[N] input_lengths) => (attention_mask) { y = Neg(input_lengths) }"
    )
    assert set(feed["attention_mask"].flat) == {0, 1}
    assert set(feed["input_lengths"]) == {feed["attention_mask"].shape[1]}


def test_unseeded_random_operators_raise_no_false_alarm_and_stay_unseeded():
    before = parse("""(float[N, 8] x) => (y) <float half = {0.5}, bool yes = {1}> {
        dead = RandomUniformLike(x) t = Identity(x) a = RandomNormalLike(t) b = Dropout(t, half, yes)
        c = Bernoulli(half) s = Sum(a, b, c) y = Identity(s) }""")
    after = graphopt.optimize(before)
    assert operators(after) == "RandomNormalLike Dropout Bernoulli Sum"
    assert not any(node.attribute for node in after.graph.node)
    assert graphopt.check(before, after).ok


@pytest.mark.parametrize(
    ("got", "want", "ok"),
    [
        (np.float32([1, 1000.0001]), np.float32([1, 1000]), True),
        (np.float32([1.01, 1]), np.float32([1, 1]), False),
        (np.float32([1.01e-9, 1e-9]), np.float32([1e-9, 1e-9]), False),
        (np.float32([1.5, -3e38]), np.float32([1, -3e38]), False),
        (np.float32([np.nan, np.inf]), np.float32([np.nan, np.inf]), True),
        (np.float32([np.nan, 1]), np.float32([1, np.nan]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.float32([[1]]), np.float32([1]), False),
        (np.float64([1]), np.float32([1]), False),
        (np.int64([2**60 + 1]), np.int64([2**60]), False),
        ([np.float32([1])], [np.float32([1]), np.float32([1])], False),
        ([{1: 0.5}], [{1: 0.5000001}], True),
    ],
)
def test_what_counts_as_the_same(got, want, ok):
    assert compare("y", got, want).ok is ok


def test_a_wrong_rewrite_is_found_left_out_and_reported(monkeypatch, caplog):
    """This rule drops a Clip's Relu without merging its bound."""
    wrong = dataclasses.replace(
        RULES["clip_chain"], apply=lambda b, x, *_: x if b.node.op_type == "Relu" else None
    )
    monkeypatch.setitem(RULES, "clip_chain", wrong)
    before = onnx.load(MODELS / "convnet.onnx")
    after = graphopt.optimize(before)
    assert operators(after).startswith("Conv Relu Clip")
    assert "rule clip_chain at Relu node producing 'positive' changed the results" in caplog.text
    assert_equivalent(before, after)


def test_a_result_that_cannot_be_mended_is_not_written(monkeypatch, tmp_path):
    from graphopt.cli.main import main

    def damage(model):
        model.graph.node(-1).op_type = "LogSoftmax"

    monkeypatch.setattr(cleanup, "remove_unused_functions", damage)
    assert main([str(MODELS / "convnet.onnx"), "-o", str(tmp_path / "out.onnx")]) == 1
    assert not list(tmp_path.iterdir())


def test_a_conversion_that_a_model_amplifies_is_refused_with_that_cause():
    nodes = "n = LayerNormalization(x, w) m = Mul(n, big) s = Sin(m) y = Tan(s)"
    model = parse(f"(float[N, 64] x) => (y) {{ {nodes} }}", 17, w=(64,), big=np.float32(1e9))
    with pytest.raises(graphopt.MismatchError, match=r"amplifies rounding.*keep the opset"):
        graphopt.optimize(model, opset=13)


def test_an_output_that_amplifies_rounding_loses_only_the_rules_that_round_before_it(caplog):
    model = amplifying()
    assert operators(graphopt.optimize(model, check=False)) == "Mul Mul Sub Mul"
    assert operators(graphopt.optimize(model)) == "Mul Mul Mul Sub Mul"
    assert "rules that reorder float arithmetic are left out" in caplog.text
    assert "amplifies rounding" in graphopt.check(model).outputs[0].note
