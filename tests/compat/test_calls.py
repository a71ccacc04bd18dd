import numpy as np
import onnx
import pytest

import graphopt
from graphopt.compat import rule_names, simplify, slim
from graphopt.passes.catalog import catalog
from tests.support import MODELS, assert_equivalent, assert_same, make_feed, operators, parse, run

CONVNET = str(MODELS / "convnet.onnx")
CUSTOM = parse("(float[3] x) => (y) { t = Identity(x) y = my.Op(t) }", domains=', "my": 1')


def two_outputs():
    return parse(
        "(float[N, 4] x) => (float[N, 4] y, float[N, 4] z) { t = Neg(w) h = MatMul(x, t) y = Relu(h) i = Identity(x) z = Abs(i) }",
        w=(4, 4),
    )


def sizes(port):
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


@pytest.mark.parametrize("given", [CONVNET, onnx.load(CONVNET)], ids=["path", "proto"])
def test_both_give_what_their_originals_give_and_print_nothing(given, capfd):
    model, ok = simplify(given, 3)
    assert ok is True
    assert (
        operators(model)
        == operators(slim(given))
        == "Conv Clip GlobalAveragePool Reshape Gemm Softmax"
    )
    assert_equivalent(onnx.load(CONVNET), model, [make_feed(model, (9,))])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda m: simplify(m, overwrite_input_shapes={"x": [3, 4]})[0], [3, 4]),
        (lambda m: simplify(m, overwrite_input_shapes={None: np.int64([3, 4])})[0], [3, 4]),
        (lambda m: simplify(m, overwrite_input_shapes={"x": [0, -1]})[0], ["N", 4]),
        (lambda m: simplify(m, input_shapes={"x": (3, 4)}, dynamic_input_shape=True)[0], [3, 4]),
        (lambda m: simplify(m, test_input_shapes={"x": [3, 4]})[0], ["N", 4]),
        (lambda m: slim(m, input_shapes=["x:3,4"]), [3, 4]),
        (lambda m: slim(m, model_check=True, model_check_inputs=["x:3,4"]), ["N", 4]),
    ],
)
def test_shapes(call, wanted):
    result = call(two_outputs())
    assert sizes(result.graph.input[0]) == sizes(result.graph.output[0]) == wanted


def test_the_check_runs_on_the_test_shapes_and_the_given_data(tmp_path):
    model = parse("(float[N] x) => (y) <int64[1] i = {5000}> { y = Gather(x, i) }")
    with pytest.raises(graphopt.GraphoptError, match="cannot take the given sizes"):
        simplify(model, 1, test_input_shapes={"x": [3]})
    assert simplify(model, 1, test_input_shapes={"x": [5001]})[1] is True
    with pytest.raises(graphopt.GraphoptError, match="fails on the given feed"):
        simplify(model, input_data={"x": np.zeros(3, np.float32)})
    np.save(tmp_path / "x.npy", np.zeros(3, np.float32))
    with pytest.raises(graphopt.GraphoptError, match="fails on the given feed"):
        slim(model, model_check_inputs=[f"x:{tmp_path / 'x.npy'}"])


def test_a_check_that_was_asked_for_and_cannot_run_is_no_pass():
    assert simplify(CUSTOM)[1] is True
    assert simplify(CUSTOM, check_n=1)[1] is False
    assert operators(slim(CUSTOM)) == "Op"
    assert slim(CUSTOM, model_check=True) is None


@pytest.mark.parametrize(
    ("call", "left"),
    [
        (lambda m: simplify(m)[0], "MatMul Relu Abs"),
        (lambda m: simplify(m, perform_optimization=False)[0], "MatMul Relu Identity Abs"),
        (
            lambda m: simplify(m, skipped_optimizers=["eliminate_identity"])[0],
            "MatMul Relu Identity Abs",
        ),
        (lambda m: simplify(m, skip_constant_folding=True)[0], "Neg MatMul Relu Abs"),
        (lambda m: simplify(m, unused_output=["y"])[0], "Abs"),
        (
            lambda m: slim(m, skip_optimizations=["constant_folding", "graph_fusion"]),
            "Neg MatMul Relu Identity Abs",
        ),
        (lambda m: slim(m, inputs=["h"], outputs=["y"]), "Relu"),
        (lambda m: slim(m, outputs=["h:int32"]), "MatMul Cast"),
    ],
)
def test_options_that_choose_the_nodes(call, left):
    assert operators(call(two_outputs())) == left


def test_batch_norm_can_be_kept():
    assert "BatchNormalization" in operators(simplify(CONVNET, skip_fuse_bn=True)[0])
    assert "BatchNormalization" in operators(slim(CONVNET, skip_fusion_patterns=["FusionConvBN"]))


def test_weights_that_are_inputs_become_constants_unless_they_are_to_stay():
    model = parse("(float[N, 4] x, float[4] w) => (y) { t = Neg(w) y = Mul(x, t) }", w=(4,))
    assert operators(simplify(model)[0]) == operators(slim(model)) == "Mul"
    assert len(simplify(model, mutable_initializer=True)[0].graph.input) == 2


def test_thresholds_and_shape_inference():
    model = parse(
        "(float[N, 512] x) => (y) <int64[1] s = {512}> { c = ConstantOfShape(s) t = Max(x, c) y = Neg(t) }"
    )
    assert "ConstantOfShape" not in operators(simplify(model)[0])
    assert "ConstantOfShape" in operators(simplify(model, tensor_size_threshold="1KB")[0])
    assert "ConstantOfShape" in operators(slim(model, size_threshold=100))
    assert slim(model).graph.value_info
    assert not slim(model, no_shape_infer=True).graph.value_info
    assert simplify(model, target_opset_version=13)[0].opset_import[0].version == 13


def test_fp16_changes_the_ports_too_with_no_cast_left():
    before = two_outputs()
    after, feed = slim(before, dtype="fp16"), make_feed(before, (3,))
    assert operators(after) == "MatMul Relu Abs"
    wanted = [x.astype(np.float16) for x in run(before, feed)]
    assert_same(run(after, {"x": feed["x"].astype(np.float16)}), wanted)
    with pytest.raises(graphopt.UnsupportedError, match=r"dtype: .*back to float32"):
        slim(after, dtype="fp32")


def test_saving(tmp_path):
    model = parse("(float[N, 40] x) => (y) { y = MatMul(x, w) }", w=(40, 40))
    assert slim(model, str(tmp_path / "a.onnx"), save_as_external_data=True) is None
    simplify(model, output_path=tmp_path / "b.onnx", external_data_threshold="1KB")
    assert sorted(x.name for x in tmp_path.iterdir()) == [
        "a.onnx",
        "a.onnx.data",
        "b.onnx",
        "b.onnx.data",
    ]
    assert_equivalent(model, onnx.load(tmp_path / "a.onnx"))


@pytest.mark.parametrize(
    ("call", "options", "complaint"),
    [
        (simplify, {"custom_lib": "ops.so"}, "custom_lib"),
        (simplify, {"certify": True}, "certify"),
        (simplify, {"providers": ["CUDAExecutionProvider"]}, "providers"),
        (simplify, {"initializers_as_constants": False}, "initializers_as_constants"),
        (simplify, {"skipped_optimizers": ["eliminate_deadend"]}, "eliminate_deadend"),
        (simplify, {"skipped_optimizers": ["fuse_bn_in_conv"]}, "did you mean 'fuse_bn_into_conv'"),
        (simplify, {"unused_output": ["q"]}, "no output named 'q'"),
        (slim, {"dump_to_disk": True}, "dump_to_disk"),
        (slim, {"dtype": "int8"}, "dtype"),
        (slim, {"input_shape": ["x:1,4"]}, "did you mean 'input_shapes'"),
        (slim, {"save_as_external_data": True}, "needs output_model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(call, options, complaint):
    with pytest.raises(graphopt.GraphoptError, match=complaint):
        call(two_outputs(), **options)


def test_defaults_that_are_spelled_out_are_not_refused():
    spelled = {
        "certify": None,
        "providers": ["CPUExecutionProvider"],
        "extra_optimizers": [],
        "range_opt": False,
    }
    assert simplify(two_outputs(), include_subgraph=True, input_fill="random", **spelled)[1]


def test_each_pass_stands_for_rules_that_exist():
    assert rule_names.rules_for(rule_names._RULES) <= {entry.name for entry in catalog()}
