import itertools

import numpy as np
import pytest

import graphopt
from tests.passes.cases import declines, each, fires, misses
from tests.support import assert_equivalent, operators, parse

CASES = [
    fires(
        "integer_times_zero", "(int32[3] x) => (y) <int32[2, 1] z = {0, 0}> { y = Mul(z, x) }", ""
    ),
    fires(
        "integer_times_zero",
        "(int64[20, 30] x) => (y) <int64 z = {0}> { n = Neg(x) y = Mul(n, z) }",
        "Expand",
    ),
    fires(
        "integer_times_zero",
        "(uint8[N, 3] x) => (y) <uint8[3] z = {0, 0, 0}> { y = BitwiseAnd(x, z) }",
        "Shape Expand",
    ),
    fires("integer_times_zero", "(bool[N] x) => (y) <bool[3] z = {0, 0, 0}> { y = And(x, z) }", ""),
    fires(
        "integer_times_zero",
        "(int32[N] x) => (y) <int32 z = {0}> { y = Div(z, x) }",
        "Shape Expand",
    ),
    declines(
        "integer_times_zero", "(float[N] x) => (y) <float z = {0}> { y = Mul(x, z) }", "inf * 0"
    ),
    misses(
        "integer_times_zero",
        "(int32[N, 2] x) => (y) <int32[2] z = {0, 1}> { y = Mul(x, z) }",
        unless=("{0, 1}", "{0, 0}"),
    ),
    fires(
        "float_times_zero",
        "(float16[N, 3] x) => (y) <float16[2, 1, 1] z = {0, 0}> { y = Mul(x, z) }",
        "Shape Expand",
    ),
    misses(
        "float_times_zero",
        "(float[N] x) => (y) <float z = {0}> { y = Div(x, z) }",
        unless=("Div", "Mul"),
    ),
    misses(
        "float_times_zero",
        "(float[N] x) => (y) <float z = {1e-30}> { y = Mul(x, z) }",
        unless=("1e-30", "0"),
    ),
    fires("integer_minus_itself", "(int32[N, 3] x) => (y) { y = Sub(x, x) }", "Shape Expand"),
    declines("integer_minus_itself", "(float[N] x) => (y) { y = Sub(x, x) }", "NaN"),
    fires("float_minus_itself", "(float[N] x) => (y) { y = Sub(x, x) }", "Shape Expand"),
    misses(
        "float_minus_itself",
        "(float[N] x, float[N] v) => (y) { y = Sub(x, v) }",
        unless=("x, v)", "x, x)"),
    ),
    fires(
        "integer_modulo_one",
        "(int32[N] x) => (y) <int32[2, 1] k = {1, 1}> { y = Mod(x, k) }",
        "Shape Expand",
    ),
    declines(
        "integer_modulo_one",
        "(float[N] x) => (y) <float k = {1}> { y = Mod<fmod = 1>(x, k) }",
        "fraction",
    ),
    fires("or_true", "(bool[N] x) => (y) <bool k = {1}> { y = Or(k, x) }", "Shape Expand"),
    misses(
        "or_true",
        "(bool[N, 2] x) => (y) <bool[2] k = {1, 0}> { y = Or(k, x) }",
        unless=("{1, 0}", "{1, 1}"),
    ),
]
ZEROS = {
    "scalar": "z = Identity(zero)",
    "unsqueezed": "z = Unsqueeze(zero, axes)",
    "reshaped": "z = Reshape(zeros, column)",
    "expanded": "z = Expand(zero, big)",
    "expanded to a dynamic shape": "s = Shape(like) z = Expand(zero, s)",
    "expanded, then unsqueezed": "s = Shape(like) e = Expand(zero, s) z = Unsqueeze(e, axes)",
    "filled": "s = Shape(like) f = ConstantOfShape(s) z = CastLike(f, x)",
}


@pytest.mark.parametrize(
    ("zero", "shape"), list(itertools.product(ZEROS, ["", "[1]", "[N]", "[2, 1, N, 3]"]))
)
@pytest.mark.parametrize("kind", ["int32", "uint64", "float"])
def test_times_zero_has_the_broadcast_shape_and_type_however_the_zero_arrives(zero, shape, kind):
    before = parse(f"""({kind}{shape} x, float[M, 1] like) => (y)
        <{kind} zero = {{0}}, {kind}[4] zeros = {{0, 0, 0, 0}}, int64[3] axes = {{0, 1, 2}},
         int64[2] column = {{4, 1}}, int64[5] big = {{40, 2, 40, 1, 1}}>
        {{ {ZEROS[zero]} y = Mul(x, z) }}""")
    after = graphopt.optimize(before, check=False, fast_math=kind == "float")
    assert "Mul" not in operators(after)
    assert_equivalent(before, after)


def test_times_zero_works_on_an_input_of_unknown_rank():
    before = parse("(int32[] x) => (y) <int32[2, 1] z = {0, 0}> { y = Mul(x, z) }")
    after = graphopt.optimize(before, check=False)
    assert operators(after) == "Shape Expand"
    assert_equivalent(before, after, [{"x": np.ones(s, np.int32)} for s in ((), (3,), (4, 1, 0))])


def test_the_work_that_feeds_a_dynamic_zero_goes_too():
    before = parse("(int32[N, 3] x) => (y) <int32 z = {0}> { a = Abs(x) b = Neg(a) y = Mul(b, z) }")
    assert operators(graphopt.optimize(before)) == "Shape Expand"


def test_floats_keep_their_nan_and_signed_zero_without_fast_math():
    before = parse("""(float[5] x) => (a, b, c, d) <float z = {0}>
        { a = Mul(x, z) b = Div(z, x) c = Sub(x, x) d = Add(x, z) }""")
    after = graphopt.optimize(before, check=False)
    assert operators(after) == "Mul Div Sub Add"
    assert_equivalent(before, after, exact=True)


CASES += [
    fires(
        "function_of_filled",
        "(float[N, 3] x) => (y) { s = Shape(x) z = ConstantOfShape(s) n = Neg(z) y = Exp(n) }",
        "Shape Expand",
    ),
    declines(
        "function_of_filled",
        "(float[N] x) => (y) <float[2, 1] k = {3, 3}> { s = Shape(x) z = Expand(k, s) y = Exp(z) }",
        "adds to the shape",
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
