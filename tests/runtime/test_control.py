import numpy as np
import pytest

import graphopt
from tests.lowering.support import assert_kernels_agree
from tests.support import parse

pytestmark = pytest.mark.usefixtures("compiled")
TRIPS = {"none": np.int64(0), "four": np.int64(4), "yes": np.array(True), "limit": np.float32(9)}


@pytest.mark.parametrize(
    "body",
    [
        """e = Exp(x) t = ReduceMax<keepdims = 0>(x) c = Greater(t, w) r = If(c) <
        then_branch = p () => (float[N, 4] a) { a = Add(e, w) },
        else_branch = q () => (float[M, 4] b) { b = Concat<axis = 0>(x, e) }> y = Softmax<axis = 0>(r)""",
        """r, y = Loop(four, "", x) <body = b (int64 i, bool c, float[N, 4] s) => (bool d, float[N, 4] t, float[N, 4] u) {
        d = Identity(c) f = Cast<to = 1>(i) a = Mul(s, x) t = Add(a, f) u = Neg(t) }>""",
        """y = Loop("", yes, x) <body = b (int64 i, bool c, float[K, 4] s) => (bool d, float[L, 4] t) {
        a = Abs(s) t = Concat<axis = 0>(a, x) m = ReduceSum<keepdims = 0>(a) d = Less(m, limit) }>""",
        """n = ArgMax<keepdims = 0>(x) m = ReduceMin<keepdims = 0>(n) y = Loop(m, yes, x) <
        body = b (int64 i, bool c, float[N, 4] s) => (bool d, float[N, 4] t) { d = Identity(c) odd = Less(i, four)
        t = If(odd) <then_branch = p () => (float[N, 4] u) { u = MatMul(s, v) }, else_branch = q () => (float[N, 4] z) { z = Neg(s) }> }>""",
    ],
)
def test_the_host_drives_bodies_of_kernels(body):
    model = parse(f"(float[N, 4] x) => (y) {{ {body} }}", w=np.float32(1.5), v=(4, 4), **TRIPS)
    assert_kernels_agree(model, (3,), (1,), (9,), (40,), (3,))


def test_a_loop_with_no_trips_gives_its_start_and_an_empty_stack():
    model = parse(
        """(float[N, 4] x, int64 n) => (r, y) { r, y = Loop(n, "", x) <
        body = b (int64 i, bool c, float[N, 4] s) => (bool d, float[N, 4] t, float[N, 4] u) { d = Identity(c) t = Neg(s) u = Abs(s) }> }"""
    )
    x = np.ones((2, 4), np.float32)
    results = graphopt.compile(model, backend="triton", fallback=False).run({"x": x, "n": 0})
    assert results["y"].shape == (0, 2, 4)
    assert (results["r"] == x).all() and not np.shares_memory(results["r"], x)
