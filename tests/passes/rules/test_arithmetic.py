import numpy as np

from tests.passes.cases import declines, each, fires, misses


def binary(body, constants, x="float[N] x"):
    return f"({x}) => (y) <{constants}> {{ {body} y = Abs(t) }}"


CASES = [
    fires(
        "neutral_operand",
        binary("a = Mul(k, x) b = Div(a, k) t = Pow(b, k)", "float k = {1}"),
        "Abs",
    ),
    fires("neutral_operand", binary("t = Sub(x, k)", "float k = {0}"), "Abs"),
    fires("neutral_operand", binary("t = Add(x, k)", "float k = {-0.0}"), "Abs"),
    fires(
        "neutral_operand", binary("t = Add(k, x)", "int32[3] k = {0, 0, 0}", "int32[N, 3] x"), "Abs"
    ),
    declines("neutral_operand", binary("t = Add(x, k)", "float k = {0}"), "-0 + 0"),
    declines("neutral_operand", binary("t = Mul(x, k)", "float[3] k = {1, 1, 1}"), "enlarge"),
    declines("neutral_operand", binary("t = Mul(x, k)", "float[1, 1] k = {1}"), "enlarge"),
    declines(
        "neutral_operand",
        binary("t = Add(x, k)", "int32[2, 1] k = {0, 0}", "int32[3] x"),
        "enlarge",
    ),
    misses(
        "neutral_operand", binary("t = Mul(x, k)", "float k = {1.000001}"), unless=("1.000001", "1")
    ),
    misses(
        "neutral_operand",
        binary("t = Div(k, x)", "float k = {1}"),
        unless=("Div(k, x)", "Div(x, k)"),
    ),
    fires("float_plus_zero", binary("t = Add(k, x)", "float k = {0}"), "Abs"),
    declines("float_plus_zero", binary("t = Add(x, k)", "float[2, 1] k = {0, 0}"), "enlarge"),
    fires("involution", "(float[N] x) => (y) { a = Neg(x) b = Neg(a) y = Exp(b) }", "Exp"),
    misses("involution", "(float[N] x) => (y) { a = Abs(x) y = Neg(a) }", unless=("Abs", "Neg")),
    fires("idempotent", "(float[N] x) => (y) { a = Floor(x) y = Floor(a) }", "Floor"),
    misses("idempotent", "(float[N] x) => (y) { a = Neg(x) y = Relu(a) }", unless=("Neg", "Relu")),
    fires("add_negated", "(float[N] x, float[N] v) => (y) { n = Neg(x) y = Add(n, v) }", "Sub"),
    misses(
        "add_negated",
        "(float[N] x, float[N] v) => (y) { n = Neg(x) y = Sub(n, v) }",
        unless=("Sub(n, v)", "Sub(v, n)"),
    ),
    fires(
        "times_reciprocal",
        "(float[N] x, float[N] v) => (y) { r = Reciprocal(v) y = Mul(r, x) }",
        "Div",
    ),
    misses(
        "times_reciprocal",
        binary("r = Div(k, x) t = Mul(r, x)", "int32 k = {1}", "int32[1] x"),
        unless=("int32", "float"),
    ),
    fires(
        "constant_chain",
        binary("a = Mul(c, x) t = Div(a, d)", "float c = {3}, float d = {7}"),
        "Mul Abs",
    ),
    fires(
        "constant_chain",
        binary("a = Sub(x, c) t = Add(a, d)", "int32 c = {3}, int32 d = {7}", "int32[N] x"),
        "Sub Abs",
    ),
    declines(
        "constant_chain", binary("a = Add(x, c) t = Sub(a, c)", "float c = {12582912}"), "cancel"
    ),
    declines("constant_chain", binary("a = Mul(x, c) t = Mul(a, c)", "float c = {1e25}"), "range"),
    declines(
        "constant_chain",
        binary("a = Div(x, c) t = Mul(a, c)", "int32 c = {2}", "int32[N] x"),
        "rounds",
    ),
    fires(
        "mask_twice",
        "(float[N] x, bool[N] c) => (y) { m = Cast<to = 1>(c) a = Mul(x, m) y = Mul(a, m) }",
        "Cast Mul",
    ),
    misses(
        "mask_twice",
        "(float[N] x, int32[N] c) => (y) { m = Cast<to = 1>(c) a = Mul(x, m) y = Mul(a, m) }",
        unless=("int32", "bool"),
    ),
    *(
        fires(
            "constant_into_where",
            f"(bool[N] c) => (y) <float p = {{0}}, float q = {{-3e38}}, float[1, 1] k = {{-2}}> {{ t = Where(c, p, q) y = {node} }}",
            "Where",
            also=("fold_constants",),
        )
        for node in ("Mul(t, k)", "Sub(k, t)", "Div(t, k)", "Div(k, t)")
    ),
    declines(
        "constant_into_where",
        "(bool[N] c) => (y) { t = Where(c, p, q) y = Mul(t, q) }",
        "wider type",
        weights={"p": np.float16(0), "q": np.float16(3)},
    ),
    fires(
        "where_not",
        "(int32[N] x, int32[N] v, bool[N] c) => (y) { n = Not(c) y = Where(n, x, v) }",
        "Where",
    ),
    misses(
        "where_not",
        "(int32[N] x, int32[N] v, bool[N] c) => (y) { y = Where(c, x, v) }",
        unless=("y = Where(c,", "n = Not(c) y = Where(n,"),
    ),
    fires(
        "where_decided",
        binary("t = Where(c, k, x)", "bool c = {0}, int32 k = {2}", "int32[N] x"),
        "Abs",
    ),
    declines(
        "where_decided",
        binary("t = Where(c, k, x)", "bool c = {1}, int32 k = {2}", "int32[N] x"),
        "enlarge",
    ),
    fires(
        "implicit_broadcast",
        "(float[N, 3] x, float[3] v) => (y) { s = Shape(x) e = Expand(v, s) y = Add(x, e) }",
        "Add",
    ),
    fires(
        "implicit_broadcast",
        "(float[N] x) => (y) { s = Shape(x) e = ConstantOfShape<value = float[1] {2}>(s) y = Sub(e, x) }",
        "Sub",
    ),
    declines(
        "implicit_broadcast",
        "(float[N, 3] x, float[3] v) => (y) { s = Shape(x) e = Expand(v, s) y = Add(v, e) }",
        "needs the expanded",
    ),
]
CASES += [
    fires(
        "neutral_operand",
        "(bool[3] x, float[N, 3] v) => (y) <bool yes = {1}> { s = Shape(v) all = Expand(yes, s) y = And(all, x) }",
        "Shape Expand",
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
