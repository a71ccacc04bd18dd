"""Planted faults must be caught and placed. benchmarks/faults.py does the same to real networks."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphopt
from graphopt.lowering.frontend.ops import LOWERINGS
from graphopt.passes.rules import RULES
from graphopt.testing import assert_equivalent
from tests.support import MODELS, ROOT, make_feed, operators, parse, run

ENCODER = MODELS / "encoder.onnx"
CHAIN = """(float[N, 16] x) => (y, z) <float epsilon = {{1e-5}}> {{
    a = MatMul(x, w) b = Tanh(a) c = LayerNormalization<{norm}>(b, g) d = {then} e = Softmax<axis = {axis}>(d) y = MatMul(e, w) z = Neg(a) }}"""
W = np.sin(np.arange(256, dtype=np.float32) ** 2).reshape(16, 16)


def chain(norm="epsilon = 1e-5", then="Erf(c)", axis=1):
    return parse(CHAIN.format(norm=norm, then=then, axis=axis), w=W, v=W.T, g=W[1])


def renamed(model):
    ports = {x.name for x in (*model.graph.input, *model.graph.output, *model.graph.initializer)}
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [name if name in ports else f"other_{name}" for name in names]
    return model


@pytest.mark.parametrize(
    ("fault", "place", "why"),
    [
        ({"axis": 0}, "e", "attribute 'axis' is 0, and the original's 1"),
        ({"norm": "epsilon = 5e-4"}, "c", "attribute 'epsilon' is 0.0005"),
        ({"then": "Tanh(c)"}, "d", "the original has 'Erf' here"),
        ({"then": "Sqrt(c)"}, "d", "NaN or infinity"),
    ],
)
def test_the_first_wrong_node_is_named_even_under_other_names(fault, place, why):
    result = graphopt.check(chain(), chain(**fault))
    assert [output.ok for output in result.outputs] == [False, True]
    assert (result.culprit.kind, result.culprit.name) == ("node", place)
    assert why in str(result)
    assert graphopt.check(chain(), renamed(chain(**fault))).culprit.name == f"other_{place}"


def test_a_node_that_only_magnifies_rounding_is_not_blamed():
    text = (
        "(float[N, 16] x) => (y) <float k = {1000}> { a = %s b = Sub(a, k) c = %s(b) y = Neg(c) }"
    )
    first = parse(text.replace("a = %s", "a = Add(x, k)") % "Erf")
    second = parse(
        text.replace("a = %s", "t = Add(x, half) a = Add(t, half)") % "Tanh", half=np.float32(500)
    )
    assert graphopt.check(first, second).culprit.name == "c"


def test_a_float16_overflow_is_named_and_float64_shows_what_it_is():
    text = "(float[N, 16] x) => (y) <float k = {1e5}> { a = Mul(x, k) h = Cast<to = %d>(a) f = Cast<to = 1>(h) y = Div(f, k) }"
    result = graphopt.check(parse(text % 1), parse(text % 10), float64=True)
    assert (result.culprit.name, "overflows float16" in result.culprit.reason) == ("h", True)
    assert "agree in float64" in result.outputs[0].note


def test_float64_tells_rounding_from_a_fault():
    text = "(float[N, 16] x) => (y) <float k = {1e5}, float half = {5e4}> { %s y = Sub(a, k) }"
    first, second = parse(text % "a = Add(x, k)"), parse(text % "t = Add(x, half) a = Add(t, half)")
    assert not graphopt.check(first, second).ok
    assert "this is rounding" in assert_equivalent(first, second, float64=True).outputs[0].note
    assert "this is a fault" in graphopt.check(chain(), chain(axis=0), float64=True).outputs[0].note


def test_tolerances_can_be_set_for_each_type():
    pair = chain(), chain(norm="epsilon = 5e-4")
    assert graphopt.check(*pair, rtol=0.1).ok
    assert graphopt.check(*pair, rtol={"float32": 0}, atol=0.1).ok
    assert not graphopt.check(*pair, rtol={"float16": 0.1}).ok
    with pytest.raises(graphopt.GraphoptError, match="did you mean 'float16'"):
        graphopt.check(*pair, rtol={"flaot16": 1})


def test_outputs_that_prove_nothing_are_named():
    model = parse(
        "(float[N, 4] x) => (a, b, c, d) { r = RandomNormalLike(x) a = Add(x, r) b = Sub(x, x) c = Div(b, b) d = Neg(x) }"
    )
    for backend in (None, "reference"):
        result = assert_equivalent(model, backend=backend)
        assert [x.proves_nothing for x in result.outputs] == [
            "it is random",
            "it is constant",
            "it is all NaN",
            "",
        ]


def test_ranges_sizes_and_some_inputs_can_be_given():
    first, second = (
        parse(f"(float[N, M] x, float[N] v) => (y) {{ y = {op}(x) }}") for op in ("Abs", "Identity")
    )
    assert not graphopt.check(first, second).ok
    assert graphopt.check(first, second, ranges={"x": (0, 5)}).ok
    assert graphopt.check(first, second, feed={"x": np.ones((9, 2), np.float32)}).ok
    assert graphopt.check(first, second, dims={"M": 0}).outputs[0].proves_nothing == "it is empty"


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "reference"},
        {"backend": "cpu", "ort_opt_level": "all"},
        {"backend": "triton", "reference": "reference"},
    ],
    ids=str,
)
def test_a_sound_model_agrees_with_itself_on_each_backend(settings):
    assert assert_equivalent(MODELS / "convnet.onnx", **settings).runs == 2


def test_stored_outputs(tmp_path, command):
    onnx.save(chain(), model := tmp_path / "model.onnx")
    feed = make_feed(chain(), [3])
    y, z = run(chain(), feed)
    (folder := tmp_path / "test_data_set_0").mkdir()
    for name, value in {"input_0": feed["x"], "output_0": y, "output_1": z}.items():
        onnx.save_tensor(numpy_helper.from_array(value), folder / f"{name}.pb")
    np.savez(tmp_path / "in.npz", **feed)
    np.savez(tmp_path / "out.npz", y=y, z=-z)
    assert (
        command("check", model, folder)["ok"]
        and command("check", model, tmp_path, "--backend", "triton")["ok"]
    )
    found = command("check", model, tmp_path / "out.npz", "--feed", tmp_path / "in.npz", status=1)
    assert [(x["ok"], round(x["cosine"])) for x in found["outputs"]] == [(True, 0), (False, 2)]
    assert (
        "nothing for the output 'y'"
        in command("check", model, tmp_path / "in.npz", status=2)["error"]
    )


def test_a_bundle_is_checked_against_a_model(command, tmp_path):
    onnx.save(chain(), tmp_path / "a.onnx")
    onnx.save(chain(axis=0), tmp_path / "b.onnx")
    command("compile", tmp_path / "a.onnx", "--arch", "gfx942", "-o", tmp_path / "a.gopt")
    assert command("check", tmp_path / "a.onnx", tmp_path / "a.gopt")["ok"]
    assert (
        command("check", tmp_path / "b.onnx", tmp_path / "a.gopt", status=1)["culprit"]["name"]
        == "e"
    )


@pytest.mark.parametrize(
    ("backend", "rule", "op", "name"),
    [
        (None, "merge_projections", "Split", "axis"),
        ("triton", "fuse_attention", "Attention", "is_causal"),
    ],
)
def test_a_wrong_rewrite_is_named(monkeypatch, backend, rule, op, name):
    def apply(b, *inputs, right=RULES[rule].apply):
        outcome = right(b, *inputs)
        for node in (node for node in b.new_nodes if node.op_type == op):
            node.attributes.add(graphopt.ir.nodes.attribute_of(name, 1))
        return outcome

    monkeypatch.setitem(RULES, rule, dataclasses.replace(RULES[rule], apply=apply))
    culprit = graphopt.check(ENCODER, backend=backend).culprit
    assert (culprit.kind, culprit.name) == ("rewrite", rule)


def test_a_wrong_kernel_is_named_and_reduced_to_its_node(monkeypatch, tmp_path):
    monkeypatch.setitem(LOWERINGS, "Erf", LOWERINGS["Swish"])
    result = graphopt.check(chain(), backend="triton", reduce=tmp_path / "small")
    assert (result.culprit.kind, "Erf node producing 'd'" in result.culprit.nodes) == (
        "kernel",
        True,
    )
    model, feed = result.reduced
    assert operators(onnx.load(model)) == "Erf"
    assert not graphopt.check(model, backend="triton", feed=dict(np.load(feed))).ok


def test_two_models_are_reduced_together(tmp_path, command):
    broken = onnx.load(ENCODER)
    softmax = next(node for node in broken.graph.node if node.op_type == "Softmax")
    softmax.ClearField("attribute")
    softmax.attribute.append(helper.make_attribute("axis", 2))
    onnx.save(broken, tmp_path / "b.onnx")
    first, second, feed = command(
        "check", ENCODER, tmp_path / "b.onnx", "--reduce", tmp_path / "r", status=1
    )["reduced"]
    assert [operators(onnx.load(x)) for x in (first, second)] == ["Softmax"] * 2
    assert not command("check", first, second, "--feed", feed, status=1)["ok"]
    assert (
        "would overwrite"
        in command("check", first, second, "--reduce", tmp_path / "r", status=2)["error"]
    )


def test_the_assertion_says_where():
    with pytest.raises(AssertionError, match=r"output 'y'.*\nfirst at Softmax node producing 'e'"):
        assert_equivalent(chain(), chain(axis=0))


def test_a_conversion_is_checked_against_tensorflow():
    pytest.importorskip("tensorflow")
    assert_equivalent(ROOT / "tests/fixtures/tensorflow/saved_2", reference="tensorflow")
