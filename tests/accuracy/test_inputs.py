"""Models that run only on particular sizes or values are checked all the same."""

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.accuracy.inputs.generated import InputPlan, InputSpec
from graphopt.parsers.onnx import read_proto
from tests.support import parse

ML = ', "ai.onnx.ml": 3'
COLOURS = 'ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "green"], zeros = 0>'
SHAPES = 'ai.onnx.ml.OneHotEncoder<cats_strings = ["round", "square"], zeros = 0>'
CODES = "ai.onnx.ml.OneHotEncoder<cats_int64s = [70, 900], zeros = 0>"


def assert_is_checked(model):
    result = graphopt.check(model)
    assert result.ok
    assert result.runs >= 2


def first_feed(model, run=0, **spec):
    return next(InputPlan(read_proto(model), InputSpec(**spec)).attempts(run))


@pytest.mark.parametrize(
    ("shape", "body", "features"),
    [
        ("n, 1, h, w", "c = Conv(x, k) f = Flatten(c)", 2 * 26 * 26),
        ("n, c, h, w", "c = Conv<strides = [2, 2]>(x, k) p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(c) f = Flatten(p)", 2 * 37 * 37),
        ("n, 1, h, w", "c = Conv(x, k) f = Flatten(c)", 2 * 23 * 41),
        ("n, 1, h, w", "c = Conv(x, k) f = Reshape(c, rows)", 2 * 53 * 53),
        ("n, 1, h, w", "c = Conv(x, k) f = Flatten<axis = 0>(c)", 2 * 27 * 27),
        ("n, 1, t", "p = MaxPool<kernel_shape = [160], strides = [160]>(x) f = Flatten(p)", 301),
        ("n, d", "f = Relu(x)", 100_003),
        ("n, 1, h, w", "c = Conv<dilations = [200, 1]>(x, k) p = GlobalMaxPool(c) f = Flatten(p)", 2),
    ],
)  # fmt: skip
def test_sizes_that_run_follow_from_the_weights(shape, body, features):
    text = f"(float[{shape}] x) => (y) {{ {body} y = MatMul(f, dense) }}"
    rows = np.array([-1, features])
    assert_is_checked(parse(text, k=(2, 1, 3, 3), dense=(features, 2), rows=rows))


def test_an_input_without_a_shape_gets_a_rank_that_runs():
    model = parse("(float[] x) => (y) { y = Conv(x, k) }", k=(2, 3, 3, 3))
    assert not model.graph.input[0].type.tensor_type.HasField("shape")
    assert_is_checked(model)


@pytest.mark.parametrize(
    ("port", "body"),
    [
        ("string[n, 1]", f"y = {COLOURS}(x)"),
        ("float[n]", f"c = Cast<to = 7>(x) y = {CODES}(c)"),
        ("string[n]", "y = Cast<to = 1>(x)"),
        ("string[n]", f"c = Cast<to = 7>(x) y = {CODES}(c)"),
        ("string[n, 2]", "a = Gather<axis = 1>(x, zero) b = ai.onnx.ml.ArrayFeatureExtractor(x, one) A B"),
        ("string[n, 2]", "a, b = Split<axis = -1, num_outputs = 2>(x) A B"),
        ("string[n, 2]", "t = Concat<axis = 1>(x, x) a = Slice(t, two, three, one) b = Slice(t, one, two, one) A B"),
        ("string[n]", f"""c = ai.onnx.ml.LabelEncoder<keys_strings = ["p", "q"], values_int64s = [70, 900]>(x)
            y = {CODES}(c)"""),
        ("string[n]", """c = ai.onnx.ml.CategoryMapper<cats_strings = ["p"], cats_int64s = [0], default_int64 = 9>(x)
            y = Gather(two, c)"""),
        ("map(string, float)", 'y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["p", "q"]>(x)'),
    ],
)  # fmt: skip
def test_categories_come_from_the_models_tables(port, body):
    body = body.replace("A B", f"p = {COLOURS}(a) q = {SHAPES}(b) y = Add(p, q)")
    numbers = {name: np.array([n]) for n, name in enumerate(("zero", "one", "two", "three"))}
    assert_is_checked(parse(f"({port} x) => (y) {{ {body} }}", 18, ML, **numbers))


def test_only_a_column_that_is_looked_up_holds_categories():
    text = f"(float[64, 2] x) => (y, z) {{ a, z = Split<axis = 1, num_outputs = 2>(x) y = {CODES}(a) }}"
    codes, numbers = first_feed(parse(text, 18, ML))["x"].T
    assert set(codes) == {70, 900}
    assert len(set(numbers)) == 64


def test_a_table_with_a_default_gets_its_keys_and_then_strangers_too():
    node = 'ai.onnx.ml.LabelEncoder<keys_strings = ["p", "q"], values_int64s = [1, 2]>'
    model = parse(f"(string[64] x) => (y) {{ y = {node}(x) }}", 18, ML)
    assert set(first_feed(model, 0)["x"]) == {"p", "q"}
    assert set(first_feed(model, 1)["x"]) > {"p", "q"}


def test_a_range_outranks_the_tables():
    model = parse(f"(int64[8] x) => (y) {{ y = {CODES}(x) }}", 18, ML)
    assert set(first_feed(model, ranges={"x": (70, 70)})["x"]) == {70}


def test_a_model_with_its_shapes_in_external_data_is_checked(tmp_path, command):
    model = parse(
        "(float[n, 8] x) => (float[n, 2, 2] y) { h = MatMul(x, w) y = Reshape(h, target) }",
        w=(8, 4),
        target=np.array([-1, 2, 2]),
    )
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=0)
    assert command(tmp_path / "in.onnx", "-o", tmp_path / "out.onnx")["checked"]
    assert graphopt.check(tmp_path / "out.onnx", tmp_path / "in.onnx").ok
