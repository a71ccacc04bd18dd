import pytest

import graphopt
from tests.support import assert_equivalent, operators, parse


def conv(source, result):
    return f"{result}1 = Transpose<perm = [0, 3, 1, 2]>({source}) {result}2 = Conv({result}1, w{result}) {result} = Transpose<perm = [0, 2, 3, 1]>({result}2)"


def model(body, outputs="y"):
    weights = {f"w{name}": (4, 4, 1, 1) for name in "abcy" if f"w{name})" in body}
    constants = (
        "int64[2] plane = {1, 2}, int64[1] last = {3}, int64[8] rim = {0, 1, 1, 0, 0, 2, 0, 0}"
    )
    return parse(
        f"(float[N, H, 5, 4] x) => ({outputs}) <{constants}> {{ {body} }}", k=(4,), **weights
    )


@pytest.mark.parametrize(
    ("body", "outputs", "transposes"),
    [
        (
            f"{conv('x', 'a')} r = Relu(a) {conv('r', 'b')} s = Add(b, r) {conv('s', 'c')} t = Mul(c, s) y = ReduceMax<keepdims = 0>(t, plane)",
            "y",
            1,
        ),
        (
            f"{conv('x', 'a')} p, q = Split<axis = -1, num_outputs = 2>(a) n = Neg(p) j = Concat<axis = 3>(q, n) {conv('j', 'y')}",
            "y",
            2,
        ),
        (
            f'{conv("x", "a")} p = Pad<mode = "edge">(a, rim) {conv("p", "b")} y = ArgMax<axis = 3, keepdims = 0>(b)',
            "y",
            1,
        ),
        # Moving the three readers would take three Transposes in place of one.
        (f"{conv('x', 'a')} p = Neg(a) q = Abs(a) y = Sin(a)", "p, q, y", 2),
        # Two convolutions meet before one Transpose, and do not take one each.
        (f"{conv('x', 'a')} {conv('x', 'b')} y = Max(a, b)", "y", 2),
        (
            f"{conv('x', 'a')} r = Relu(a) s = Shape(r) {conv('r', 'b')} y = ReduceSum<keepdims = 0>(b, last)",
            "s, y",
            1,
        ),
    ],
)
def test_the_fewest_transposes_are_left(body, outputs, transposes):
    before = model(body, outputs)
    after = graphopt.optimize(before, check=False)
    assert operators(after).split().count("Transpose") == transposes
    assert_equivalent(before, after)


def test_what_a_convolution_can_absorb_goes_to_its_side():
    before = model(f"p = Pad(x, rim) {conv('p', 'a')} m = Mul(a, k) r = Relu(m) y = Identity(r)")
    assert operators(graphopt.optimize(before)) == "Transpose Conv Relu Transpose"
    assert "Pad" in operators(graphopt.optimize(before, skip=["choose_layout"]))
