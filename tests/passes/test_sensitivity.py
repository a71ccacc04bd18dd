"""A rule that rounds leaves alone the values whose last bits matter, and only those."""

import numpy as np
import pytest

import graphopt
from tests.support import assert_same, operators, parse, run

RATIO = "up = Mul(x, new) r = Div(up, old)"
CONSTANTS = "<float new = {160}, float old = {441}, float one = {1}, float tiny = {1e-8}, float small = {1e-5}, float zero = {0}, float edge = {16000}, bool yes = {1}, int64 two = {2}>"
SECONDS = {"x": 441 * np.arange(1, 201, dtype=np.float32)}
TRAINED = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32)


def assert_same_bits(model, feed, **settings):
    after = graphopt.optimize(model, check=False, **settings)
    assert_same(run(after, feed), run(model, feed), exact=True)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Ceil(r)",
        "y = Cast<to = 7>(r)",
        "y = CastLike(r, two)",
        "y = Greater(r, edge)",
        "y = Mod<fmod = 1>(r, new)",
        "y = Sin(r)",
        "n = Neg(r) c = Concat<axis = 0>(n, x) a = Abs(c) y = Ceil(a)",
        "d = Sub(r, edge) y = Reciprocal(d)",
        "d = Sub(edge, r) y = Sqrt(d)",
        "m = ReduceMax<keepdims = 0>(r) y = Range(zero, m, one)",
        "c = Greater(one, zero) y = If(c) <then_branch = t () => (p) { p = Ceil(r) }, else_branch = e () => (q) { q = Neg(r) }>",
        "y = Loop(two, yes, r) <body = b (int64 i, bool c, float[N] h) => (bool d, float[N] k) { d = Identity(c) k = Ceil(h) }>",
    ],
)
@pytest.mark.parametrize("fast_math", [False, True])
def test_a_ratio_stays_apart_before_what_it_decides(ending, fast_math):
    model = parse(f"(float[N] x) => (y) {CONSTANTS} {{ {RATIO} {ending} }}")
    assert_same_bits(model, SECONDS, fast_math=fast_math)
    assert "Mul Div" in operators(graphopt.optimize(model, check=False))


def test_a_loops_result_decides_and_so_does_a_functions_argument():
    loop = f"""(float[N] start) => (y) {CONSTANTS} {{ last = Loop(two, yes, start) <body =
        b (int64 i, bool c, float[N] x) => (bool d, float[N] r) {{ d = Identity(c) {RATIO} }}> y = Ceil(last) }}"""
    assert_same_bits(parse(loop), {"start": 441 * SECONDS["x"]})
    call = f"""(float[N] x) => (y) {CONSTANTS} {{ {RATIO} y = local.Up(r) }}
        <domain: "local", opset_import: ["": 18]> Up (a) => (b) {{ b = Ceil(a) }}"""
    assert_same_bits(parse(call, domains=', "local": 1'), SECONDS)


def test_a_twin_that_decides_nothing_does_not_lend_its_rounding():
    text = f"(float[N] x) => (z, y) {CONSTANTS} {{ a = Mul(x, new) z = Div(a, old) {RATIO} y = Ceil(r) }}"
    assert_same(
        run(graphopt.optimize(parse(text), check=False), SECONDS)[1],
        run(parse(text), SECONDS)[1],
        exact=True,
    )


@pytest.mark.parametrize(
    "ending", ["y = Relu(r)", "s = Shape(r) y = Expand(r, s)", "y = Div(r, x)"]
)
def test_elsewhere_it_is_merged(ending):
    model = parse(f"(float[N] x) => (y) {CONSTANTS} {{ {RATIO} {ending} }}")
    assert "Mul Div" not in operators(graphopt.optimize(model)).removesuffix(" Div")


@pytest.mark.parametrize(
    "layer",
    [
        "p = MatMul(x, w) r = Div(p, old)",
        "p = Gemm(x, w, v) r = Div(p, old)",
        "m = MatMul(x, w) p = Add(m, v) r = Div(p, old)",
        "m = MatMul(x, w) s = Reciprocal(x) r = Mul(m, s)",
    ],
)
def test_whole_weights_keep_their_bits_and_trained_ones_need_not(layer):
    text = f"(float[N, 4] x) => (y) {CONSTANTS} {{ {layer} y = Floor(r) }}"
    feed = {"x": np.float32(21 * np.random.default_rng(0).integers(1, 30, (500, 4)))}
    whole = np.float32(21 * np.arange(16).reshape(4, 4))
    assert_same_bits(parse(text, w=whole, v=whole[0]), feed)
    kept, folded = (
        operators(graphopt.optimize(parse(text, w=w, v=w[0]), check=False))
        for w in (whole, TRAINED)
    )
    assert len(folded.split()) < len(kept.split())


@pytest.mark.parametrize(
    "ending", ["y = ArgMax<axis = 1>(r)", "y = QuantizeLinear(r, small)", "y = Log(r)"]
)
def test_a_classifiers_batch_norm_is_folded_whatever_follows(ending):
    model = parse(
        f"(float[N, 4, 3] x) => (y) {CONSTANTS} {{ c = Conv(x, w) n = BatchNormalization(c, v, v, v, var) r = Relu(n) {ending} }}",
        w=TRAINED[..., None],
        v=(4,),
        var=(4,),
    )
    assert "BatchNormalization" not in operators(graphopt.optimize(model, check=False))


@pytest.mark.parametrize("epsilon", ["tiny", "small"])
@pytest.mark.parametrize(
    "less",
    [
        "less = Sub(x, one)",
        "less = Gemm(x, ones, minus)",
        "less = BatchNormalization(x, plus, minus, nought, plus)",
    ],
)
def test_an_epsilon_is_not_absorbed_even_if_the_division_lies_outside_the_model(less, epsilon):
    model = parse(
        f"(float[N, 1] x) => (y) {CONSTANTS} {{ {less} y = Add(less, {epsilon}) }}",
        ones=np.ones((1, 1), np.float32),
        **{name: np.float32([x]) for name, x in (("minus", -1), ("plus", 1), ("nought", 0))},
    )
    assert_same_bits(model, {"x": np.float32([[1], [3]])})


def test_a_group_norm_keeps_a_small_variance_about_a_large_mean():
    model = parse(
        """(float[1, 8, 8, 8] x) => (y) <int64[3] folded = {1, 2, -1}, int64[4] back = {1, 8, 8, 8}, float[2] ones = {1, 1}> {
        g = Reshape(x, folded) n = InstanceNormalization(g, ones, ones) y = Reshape(n, back) }"""
    )
    after = graphopt.optimize(model, opset=21)
    feed = {"x": np.float32(255 + np.random.default_rng(0).standard_normal((1, 8, 8, 8)) / 20)}
    assert operators(after) == "GroupNormalization"
    assert_same(run(after, feed), run(model, feed), tolerance=1e-3)


@pytest.mark.parametrize(
    ("arithmetic", "length"),
    [
        ("p = Mul(n, prime) low = Cast<to = 6>(p)", 3000),
        ("p = Mul(n, n) low = Cast<to = 6>(p)", 50_000),
        ("q = Mul(n, prime) p = Div(q, three) low = Cast<to = 6>(p)", 9000),
        ("p = Mul(n, prime) m = Cast<to = 6>(n) k = Cast<to = 6>(prime) low = Mul(m, k)", 3000),
    ],
)
def test_arithmetic_on_sizes_wraps_around_as_it_did(arithmetic, length):
    model = parse(
        f"""(float[N] x) => (y, z) <int64[1] prime = {{1000003}}, int64[1] three = {{3}}, int64[1] zero = {{0}}> {{
        n = Shape(x) {arithmetic} wide = Cast<to = 7>(low) y = Add(wide, p) z = Less(wide, zero) }}"""
    )
    feed = {"x": np.zeros(length, np.float32)}
    assert run(model, feed)[1].all()
    assert_same_bits(model, feed)


def test_a_product_that_a_tensor_holds_is_still_followed_through_int32():
    model = parse(
        """(float[B, S, 768] x) => (y) <int32[1] width = {768}> { s = Shape(x) n = Cast<to = 6>(s) b, t, _ = Split<num_outputs = 3>(n)
        rows = Mul(b, t) count = Mul(rows, width) target = Cast<to = 7>(count) y = Reshape(x, target) }"""
    )
    assert operators(graphopt.optimize(model)) == "Reshape"
