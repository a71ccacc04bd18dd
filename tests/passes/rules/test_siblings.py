from tests.passes.cases import declines, each, fires

QKV = """(float[N, 2, 4] x) => (q, k, v) { a = MatMul(x, wq) q = Add(bq, a) k = MatMul(x, wk) c = MatMul(x, wv) v = Add(c, bv) }"""
WEIGHTS = {"wq": (4, 6), "wk": (4, 2), "wv": (4, 2), "bq": (6,), "bv": (2,)}
PAIR = "(float[N, 4] x) => (k, v) { k = MatMul(x, wk) v = MatMul(x, wv) }"
CASES = [
    fires("merge_projections", QKV, "MatMul Add Split", weights=WEIGHTS),
    fires("merge_projections", QKV, "MatMul Add Split", weights=WEIGHTS, opset=11),
    fires("merge_projections", PAIR, "MatMul Split", weights=WEIGHTS, target="triton"),
    declines("merge_projections", PAIR, "as many nodes", weights=WEIGHTS),
]


@each(CASES)
def test_rule(case):
    case.verify()
