"""Each fault that the fuzzers have found, reduced."""

import numpy as np
import pytest

import graphopt
from tests.support import assert_equivalent, feeds_for, operators, parse

GRAPHS = {
    "a Split that the layout and a rule both move": (
        13,
        "(float[1, 6, 6] x) => (y) <int64[2] s = {1, 1}> { a = Transpose<perm = [0, 2, 1]>(x) b = Conv(a, two) c = Transpose<perm = [0, 2, 1]>(b) d, e = Split<axis = 2>(c, s) y = Concat<axis = 1>(e, d) }",
    ),
    "a flag that is neither 0 nor 1": (
        18,
        "(float[N, 3, 4] x) => (y) <int64[1] z = {0}, int64[5] s = {0, 0, 0, 2, 2}> { a = Unsqueeze(x, z) y = Reshape<allowzero = -1>(a, s) }",
    ),
    "Flatten takes only floats before opset 9": (
        7,
        "(int64[N, M, 3] x) => (y) <int64[1] first = {0}, int64[1] rest = {-1}> { s = Shape(x) n = Gather(s, first) t = Concat<axis = 0>(n, rest) r = Reshape(x, t) y = Transpose(r) }",
    ),
    "a pool of nothing but padding": (
        18,
        "(float[N, 2, Q] x) => (y) <int64[6] p = {0, 0, 1, 0, 0, 2}> { t = Pad(x, p) y = AveragePool<kernel_shape = [3]>(t) }",
    ),
    "a layout that shows only once Transposes cancel": (
        13,
        "(float[4, 6, 6] x) => (y) { a = Transpose<perm = [0, 2, 1]>(x) b = Conv(a, w) c = Transpose<perm = [1, 0, 2]>(b) d = Neg(c) e = Transpose<perm = [1, 2, 0]>(d) f = Softmax(e) g = Concat<axis = 1>(f, e) h = Transpose<perm = [0, 2, 1]>(g) y = Conv(h, w) }",
    ),
    "a size that only a removed Reshape bounds": (
        13,
        "(float[N, M] x) => (y) <int64[1] last = {-1}, int64[1] end = {99999}, int64[1] one = {1}, int64[2] same = {0, -1}> { r = Reshape(x, same) a = Slice(r, last, end) b = Neg(a) y = Exp(b) }",
    ),
    "an unused constant that a rule takes up": (
        13,
        "(float[N, 4] x) => (y) <int64[1] unused = {0}, int64[1] zero = {0}, int64[1] one = {1}> { a = Transpose(x) b = Slice(a, zero, one, one) y = Transpose(b) }",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_result_is_right_and_settled(name):
    opset, text = GRAPHS[name]
    before = parse(text, opset, w=(6, 6, 1), two=(2, 6, 1))
    after = graphopt.optimize(before, check=False)
    assert_equivalent(before, after, feeds_for(before))
    assert graphopt.optimize(after, check=False) == after


def test_arithmetic_on_strings_is_left_alone():
    model = parse(
        "(string[1, 1, 4] x) => (y) { c = Conv(x, w) y = BatchNormalization(c, v, v, v, v) }",
        w=(2, 1, 1),
        v=np.float32([1, 2]),
    )
    assert operators(graphopt.optimize(model, check=False)) == "Conv BatchNormalization"


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_an_old_softmax_of_nothing_converts_to_the_opset_that_cannot_reshape_to_it(op):
    before = parse(f"(float[N, 2, M] x) => (y) {{ y = {op}<axis = 1>(x) }}", 11)
    assert_equivalent(before, graphopt.optimize(before, opset=13, check=False))


def test_any_number_but_zero_transposes():
    model = parse(
        "(float[3, N] x) => (y) { t = Transpose(x) y = Gemm<transB = 2>(t, w) }", w=(2, 3)
    )
    feed = feeds_for(model)[0]
    assert operators(graphopt.optimize(model, check=False)) == "Gemm"
    assert graphopt.check(model, backend="triton", feed=feed).ok
