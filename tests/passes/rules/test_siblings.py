from tests.passes.cases import declines, each, fires

QKV = """(float[N, 2, 4] x) => (q, k, v) { a = MatMul(x, wq) q = Add(bq, a) k = MatMul(x, wk) c = MatMul(x, wv) v = Add(c, bv) }"""
WEIGHTS = {"wq": (4, 6), "wk": (4, 2), "wv": (4, 2), "bq": (6,), "bv": (2,)}
PAIR = "(float[N, 4] x) => (k, v) { k = MatMul(x, wk) v = MatMul(x, wv) }"
HEADS = """(float[B, S, 12] x) => (q, k) <int64[2] sizes = {8, 4}, int64[4] wide = {0, 0, 4, 2}, int64[4] narrow = {0, 0, 2, 2}>
    { a, b = Split<axis = 2>(x, sizes) q = Reshape(a, wide) k = Reshape(b, narrow) }"""
TURNED = """(float[B, S, 6, 2] x) => (q, k, v) { a, b, c = Split<axis = 2, num_outputs = 3>(x) q = Transpose<perm = [0, 2, 1, 3]>(a)
    k = Transpose<perm = [0, 2, 3, 1]>(b) v = Transpose<perm = [0, 2, 1, 3]>(c) }"""
CASES = [
    fires("reshape_before_split", HEADS, "Reshape Split"),
    declines("reshape_before_split", HEADS.replace("0, 0, 4, 2", "0, 0, 2, 4"), "differ in size"),
    fires("transpose_before_split", TURNED, "Transpose Split Transpose"),
    declines(
        "transpose_before_split",
        TURNED.replace("[0, 2, 1, 3]>(c)", "[1, 0, 2, 3]>(c)"),
        "differently",
    ),
    declines(
        "merge_projections",
        QKV.replace("N, 2, 4", "N, 1024, 4"),
        "copy would cost",
        weights=WEIGHTS,
    ),
    fires("merge_projections", QKV, "MatMul Add Split", weights=WEIGHTS),
    fires("merge_projections", QKV, "MatMul Add Split", weights=WEIGHTS, opset=11),
    fires(
        "merge_projections",
        PAIR.replace("wk", "wq"),
        "MatMul Split",
        weights=WEIGHTS,
        target="triton",
    ),
    declines(
        "merge_projections", PAIR, "one kernel computes both", weights=WEIGHTS, target="triton"
    ),
    declines("merge_projections", PAIR, "as many nodes", weights=WEIGHTS),
]


@each(CASES)
def test_rule(case):
    case.verify()
