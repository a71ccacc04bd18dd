from tests.passes.cases import declines, each, fires, misses

IMAGE = "(float[N, 3, 4, 2] x) => (y) <int64[1] one = {1}, int64[1] three = {3}, int64[8] pads = {0, 1, 0, 0, 0, 0, 2, 0}>"
SWAP = """(float[B, 2, 5, 3] x) => (y) <int64[1] two = {2}, int64[1] three = {3}, int64[1] any = {-1}> {
    b = Shape<end = 1>(x) t = Shape<start = 2, end = 3>(x) s = Concat<axis = 0>(any, t, three) m = Reshape(x, s)
    u = Transpose<perm = [0, 2, 1]>(m) back = Concat<axis = 0>(b, two, three, t) y = Reshape(u, back) }"""


def between(body):
    there, back = "t = Transpose<perm = [0, 2, 3, 1]>(x)", "y = Transpose<perm = [0, 3, 1, 2]>(u)"
    return f"{IMAGE} {{ {there} {body} {back} }}"


CANCEL = {"weights": {"k": (3,)}, "also": ("transpose_chain", "same_order")}
CASES = [
    fires(
        "shape_before_transpose",
        f"{IMAGE} {{ t = Transpose(x) y = Shape<start = 1>(t) }}",
        "Shape Gather",
    ),
    declines(
        "shape_before_transpose",
        f"{IMAGE} {{ t = Transpose(x) s = Shape(t) y = Reshape(t, s) }}",
        "needed anyway",
    ),
    fires("transpose_between_reshapes", SWAP, "Transpose"),
    fires("transpose_between_reshapes", SWAP.replace("2, 5, 3]", "2, T, 3]"), "Transpose"),
    declines("transpose_between_reshapes", SWAP.replace("(b, two,", "(two, b,"), "not restored"),
    fires(
        "cancel_transposes",
        between("a = Add(t, k) s = Sigmoid(a) u = Mul(a, s)"),
        "Add Sigmoid Mul",
        **CANCEL,
    ),
    fires(
        "cancel_transposes",
        between("s = Softmax(t) m = ReduceMax(s, one) u = Concat<axis = 1>(s, m)"),
        "Softmax ReduceMax Concat",
        **CANCEL,
    ),
    fires(
        "cancel_transposes",
        between("p = Pad(t, pads) u = Slice(p, one, three, three)"),
        "Pad Slice",
        **CANCEL,
    ),
    declines(
        "cancel_transposes",
        between("m = ReduceMean(t, three) u = Sub(t, m)"),
        "last axis",
        **CANCEL,
    ),
    declines(
        "cancel_transposes", "(float[2, 3] x) => (y) { u = Neg(x) y = Transpose(u) }", "as many"
    ),
    misses(
        "cancel_transposes", between("u = Softmax(t)"), unless={"opset": 13}, opset=11, **CANCEL
    ),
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
