import numpy as np

from tests.passes.cases import declines, each, fires, misses

LOOP = """(float[2] x) => (y) <int64 trips = {TRIPS}, bool yes = {1}> { t = Loop(trips, yes, k) <body = b (int64 i, bool go, float[2] v)
    => (bool more, float[2] next) { more = Identity(go) next = Add(v, OTHER) }> y = Mul(x, t) }"""
CASES = [
    fires(
        "fold_constants",
        LOOP.replace("TRIPS", "3").replace("OTHER", "k"),
        "Mul",
        weights={"k": (2,)},
    ),
    misses(
        "fold_constants",
        LOOP.replace("TRIPS", "3").replace("OTHER", "x"),
        unless=("Add(v, x)", "Add(v, v)"),
        weights={"k": (2,)},
    ),
    declines(
        "fold_constants",
        LOOP.replace("TRIPS", "20000").replace("OTHER", "k"),
        "too costly",
        weights={"k": (2,)},
    ),
    fires(
        "lift_constant",
        "(float[2] x) => (y) { k = Constant<value_floats = [1.0, 2.0]>() y = Add(x, k) }",
        "Add",
    ),
    declines(
        "lift_constant",
        "(float[2] x) => (y) { y = Constant<value_int = 3>() }",
        "output needs a node",
    ),
    fires("known_integers", "(float[N, 2, 3] x) => (y) { s = Shape<start = 1>(x) y = Neg(s) }", ""),
    fires(
        "known_integers",
        """(float[N, M] x) => (y) <int64 minus = {-1}>
        { s = Shape(x) y = Equal(s, minus) }""",
        "",
    ),
    declines("known_integers", "(float[N, 2] x) => (y) { y = Shape(x) }", "dynamic size"),
    misses(
        "known_integers",
        "(float[N, 1, 3] x) => (y) { s = Squeeze(x) y = Shape(s) }",
        unless=("[N, 1, 3]", "[2, 1, 3]"),
    ),
    fires(
        "fold_constants",
        """(int8[12] x) => (y) <int8[4] a = {-7, 7, -7, 7}, int8[4] b = {2, -2, -2, 2}>
        { q = Div(a, b) m = Mod(a, b) r = Mod<fmod = 1>(a, b) t = Concat<axis = 0>(q, m, r) y = Add(x, t) }""",
        "Add",
    ),
    fires(
        "fold_constants",
        "(float[2, 3] x) => (y) { p = Softmax(k) y = Mul(x, p) }",
        "Mul",
        opset=11,
        weights={"k": (2, 2, 3)},
    ),
    fires(
        "fold_constants",
        "(float[3] x) => (y) { p = Erf(k) q = MatMul(p, p) y = Mul(x, q) }",
        "Mul",
        weights={"k": (3, 3)},
    ),
    fires(
        "fold_constants",
        "(float[N, 90] x) => (y) { t = Transpose(k) y = MatMul(x, t) }",
        "MatMul",
        weights={"k": (70, 90)},
    ),
    declines(
        "fold_constants",
        "(float[N, 90] x) => (y) { t = Transpose(k) p = MatMul(x, t) y = MatMul(p, k) }",
        "larger",
        weights={"k": (70, 90)},
    ),
    declines(
        "fold_constants",
        "(float[256] x) => (y) <int64[2] s = {256, 256}> { k = ConstantOfShape(s) y = Add(x, k) }",
        "larger",
    ),
    declines(
        "fold_constants",
        """(float[2] x) => (y) <int8[2] q = {1, 2}, float step = {0.5}>
        { k = DequantizeLinear(q, step) y = Add(x, k) }""",
        "quantization",
    ),
    declines(
        "fold_constants",
        "(float[2] x) => (y) { r = RandomNormalLike<seed = 1.0>(k) y = Add(x, r) }",
        "random",
        weights={"k": (2,)},
    ),
    declines(
        "fold_constants",
        "(float[2] x) => (y) { y = Cast<to = 6>(k) }",
        "undefined",
        weights={"k": np.float32([1e20])},
    ),
    misses(
        "fold_constants",
        "(float[2] x, float gain = {2}) => (y) { k = Neg(gain) y = Mul(x, k) }",
        unless=(", float gain = {2}) => (y)", ") => (y) <float gain = {2}>"),
    ),
]
MASK = """(float[N, 64, 64] x) => (y) <int64 zero = {0}, int64 one = {1}, int64 n = {64}, int64[1] down = {1}, float open = {0}, float shut = {-9}>
    { keys = Range(zero, n, one) queries = Unsqueeze(keys, down) seen = LessOrEqual(keys, queries) mask = Where(seen, open, shut) y = Add(x, mask) }"""
# The budget has room for two of the three.
TABLES = """(float[220] x) => (y) { a = Add(column, row) p = Add(x, a) b = Sub(column, row) q = Add(p, b) c = Mul(column, row) y = Add(q, c) }"""
CASES += [
    fires("fold_constants", MASK, "Add"),
    fires("fold_constants", TABLES, "Add Add Mul Add", weights={"column": (220, 1), "row": (220,)}),
]


@each(CASES)
def test_rule(case):
    case.verify()
