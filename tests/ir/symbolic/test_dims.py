import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt.ir.symbolic import dims
from graphopt.ir.symbolic.dims import (
    ShapeConflict,
    at_most,
    broadcast,
    floordiv,
    minimum,
    modulo,
    settle,
    symbol,
)
from graphopt.ir.symbolic.polynomial import Expr, divide_exactly, evaluate, high, low

N, M = symbol("n"), symbol("m")
# Each operation, on sizes and on plain integers. Divisors are made positive.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (lambda a, b: floordiv(a, dims.maximum(b, 1)), lambda a, b: a // max(b, 1)),
    (lambda a, b: modulo(a, dims.maximum(b, 1)), lambda a, b: a % max(b, 1)),
    (lambda a, b: dims.select(a, b, 3), lambda a, b: b if a >= 0 else 3),
]
TREES = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 12),
    lambda part: st.tuples(st.sampled_from(OPERATIONS), part, part),
    max_leaves=8,
)


def compute(tree, values, side):
    if isinstance(tree, tuple):
        return tree[0][side](compute(tree[1], values, side), compute(tree[2], values, side))
    return values.get(tree, tree)


@settings(max_examples=1500)
@given(TREES, TREES, st.integers(0, 9), st.integers(0, 9))
def test_simplification_bounds_and_proofs_agree_with_plain_integers(first, second, n, m):
    a, b = (compute(tree, {"n": N, "m": M}, 0) for tree in (first, second))
    x, y = (compute(tree, {"n": n, "m": m}, 1) for tree in (first, second))
    bindings = {N.atom: n, M.atom: m}
    assert evaluate(a, bindings) == evaluate(settle(a), bindings) == x
    assert low(a) <= x <= high(a)
    assert x <= y or not at_most(a, b)


def test_a_size_that_is_at_least_one_is_not_taken_for_at_least_two():
    positive = Expr.of(N.atom.at_least(1))
    half = floordiv(positive, 2)
    assert evaluate(settle(dims.select(half - 1, half, 7)), {positive.atom: 1}) == 7


def test_equal_polynomials_are_equal_however_they_were_built():
    assert (N + 1) * (N - 1) == N * N - 1
    assert (N + M) - M - N == 0
    assert floordiv(N * M * 384, M * 32) == 12 * N
    assert floordiv(floordiv(N - 2, 2) + 1, 2) == floordiv(N, 4)
    assert divide_exactly(N * N - 1, N + 1) == N - 1
    assert divide_exactly(N + 1, N) is None


def test_unnamed_sizes_equal_nothing_else():
    assert symbol(0) != symbol(1)
    assert symbol(0) != symbol("?0")
    assert symbol("n + m") != N + M


def test_broadcasting_keeps_what_it_cannot_decide():
    assert broadcast(N, 1) == N
    assert broadcast(N, 3) == 3
    assert broadcast(N, M) not in (N, M)
    assert broadcast(broadcast(N, M), N) == broadcast(M, N)
    assert broadcast(N, minimum(N, 512)) == N
    with pytest.raises(ShapeConflict):
        broadcast(2, 3)
