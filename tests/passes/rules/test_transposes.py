from tests.passes.cases import declines, each, fires

CASES = [
    fires(
        "transpose_chain",
        "(float[N, 2, 3] x) => (y) { t = Transpose<perm = [1, 2, 0]>(x) y = Transpose<perm = [0, 2, 1]>(t) }",
        "Transpose",
    ),
    declines("transpose_chain", "(float[] x) => (y) { t = Transpose(x) y = Transpose(t) }", "rank"),
]


@each(CASES)
def test_rule(case):
    case.verify()
