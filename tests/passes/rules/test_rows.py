import pytest

import graphopt
from tests.passes.cases import declines, each, fires, misses
from tests.support import assert_equivalent, operators, parse

BLOCK = """h{n} = LayerNormalization(x{n}, gain, shift{n}) a{n} = MatMul(h{n}, up{n}) b{n} = Add(a{n}, wide{n}) r{n} = Relu(b{n})
    c{n} = MatMul(r{n}, down{n}) d{n} = Add(narrow{n}, c{n}) x{m} = Add(RESIDUAL{n}, d{n})"""
SHAPES = {"shift": (4,), "up": (4, 6), "wide": (6,), "down": (6, 4), "narrow": (4,)}
WEIGHTS = {"gain": (4,)} | {f"{name}{n}": shape for name, shape in SHAPES.items() for n in range(3)}
OPTIONS = {
    "weights": WEIGHTS,
    "also": ("matmul_add_to_gemm", "unflatten_matmul", "reshape_chain", "common_subexpression"),
}
FLAT = "LayerNormalization Gemm Relu Gemm Add"


def blocks(count, x="float[B, S, 4] x0", end="Neg(x{})", residual="x"):
    body = " ".join(BLOCK.format(n=n, m=n + 1) for n in range(count)).replace("RESIDUAL", residual)
    return f"({x}) => (y) <int64[4] heads = {{0, 0, 2, 2}}> {{ {body} y = {end.format(count)} }}"


STATIC = "float[B, 3, 4] x0"
CASES = [
    fires("flatten_rows", blocks(2, STATIC), f"Reshape {FLAT} {FLAT} Neg Reshape", **OPTIONS),
    fires(
        "flatten_rows",
        blocks(3, end="Reshape(x{}, heads)"),
        f"Reshape {FLAT} {FLAT} {FLAT} Concat Reshape".replace(
            "Reshape LayerNormalization", "Reshape LayerNormalization Shape"
        ),
        **OPTIONS,
    ),
    fires(
        "flatten_rows",
        blocks(2, STATIC, "Softmax<axis = 1>(x{})"),
        f"Reshape {FLAT} {FLAT} Reshape Softmax",
        **OPTIONS,
    ),
    declines("flatten_rows", blocks(1, STATIC), "as many nodes", **OPTIONS),
    declines(
        "flatten_rows",
        blocks(3).replace("LayerNormalization", "Sum"),
        "opset 15",
        opset=13,
        **OPTIONS,
    ),
    misses("flatten_rows", blocks(2, "float[B, 4] x0"), unless=("B, 4", "B, 3, 4"), **OPTIONS),
]


@each(CASES)
def test_rule(case):
    case.verify()


@pytest.mark.parametrize("residual", ["x", "h"])
def test_a_second_run_leaves_flat_rows_as_they_are(residual):
    before = parse(blocks(3, STATIC, residual=residual), **WEIGHTS)
    once = graphopt.optimize(before, check=False)
    assert "MatMul" not in operators(once)
    assert operators(once).count("Add") == (3 if residual == "x" else 0)
    assert operators(graphopt.optimize(once, check=False)) == operators(once)
    assert_equivalent(before, once)
