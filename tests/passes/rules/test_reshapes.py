from tests.passes.cases import declines, each, fires, misses

AXES = "int64[1] first = {0}, int64[1] second = {1}"
CASES = [
    fires(
        "reshape_chain",
        "(float[2, 3, 4] x) => (y) <int64[3] s = {4, 3, 2}, int64[2] t = {0, -1}> { r = Reshape(x, s) y = Reshape(r, t) }",
        "Reshape",
    ),
    fires(
        "reshape_chain",
        f"(float[N, M] x) => (y) <{AXES}> {{ a = Unsqueeze(x, first) y = Unsqueeze(a, second) }}",
        "Unsqueeze",
    ),
    fires(
        "reshape_chain",
        "(float[N, M] x) => (y) { a = Unsqueeze<axes = [0]>(x) b = Squeeze<axes = [0]>(a) y = Neg(b) }",
        "Neg",
        opset=11,
    ),
    fires(
        "reshape_chain",
        f"(float[N, 4] x) => (y) <{AXES}> {{ a = Unsqueeze(x, first) y = Transpose<perm = [1, 0, 2]>(a) }}",
        "Unsqueeze",
    ),
    fires(
        "reshape_chain",
        "(float[0, 5, 2] x) => (y) <int64[3] s = {2, 5, -1}, int64[3] t = {0, 0, 7}> { r = Reshape(x, s) y = Reshape<allowzero = 1>(r, t) }",
        "Reshape",
    ),
    declines(
        "reshape_chain",
        f"(float[N, M, 4] x) => (y) <{AXES}, int64[5] t = {{0, 0, 0, 2, 2}}> {{ a = Unsqueeze(x, first) y = Reshape(a, t) }}",
        "every size",
    ),
    misses(
        "reshape_chain",
        f"(float[3, 4] x) => (y) <{AXES}> {{ a = Transpose(x) y = Unsqueeze(a, first) }}",
        unless=("Transpose", "Flatten<axis = 0>"),
    ),
    fires(
        "constant_reshape_target",
        """(float[N, M, 6] x) => (y) <int64[2] tail = {-1, 2}>
        { head = Shape<end = 2>(x) t = Concat<axis = 0>(head, tail) y = Reshape(x, t) }""",
        "Reshape",
    ),
    fires(
        "constant_reshape_target",
        """(float[N, M, 6] x) => (y) <int64[1] tail = {6}> { head = Shape<end = 2>(x)
        rows = ReduceProd(head) t = Concat<axis = 0>(rows, tail) y = Reshape<allowzero = 1>(x, t) }""",
        "Reshape",
    ),
    declines(
        "constant_reshape_target",
        """(float[N, 2, 3, M] x) => (y) <int64[1] six = {6}> { n = Shape<end = 1>(x) m = Shape<start = 3>(x)
        t = Concat<axis = 0>(n, six, m) y = Reshape<allowzero = 1>(x, t) }""",
        "every size",
    ),
    fires(
        "constant_expand_target",
        """(float[N, 1] x) => (y) <int64[1] k = {3}>
        { n = Shape<end = 1>(x) t = Concat<axis = 0>(n, k) y = Expand(x, t) }""",
        "Expand",
    ),
    declines(
        "constant_expand_target",
        "(float[1] x, float[N] v) => (y) { t = Shape(v) y = Expand(x, t) }",
        "dynamic",
    ),
    fires(
        "expand_chain",
        "(float[N, 1, 1] x) => (y) <int64[2] s = {2, 1}, int64[2] t = {2, 3}> { e = Expand(x, s) y = Expand(e, t) }",
        "Expand",
    ),
    declines(
        "expand_chain",
        "(float[N, 1, 1] x) => (y) <int64[2] s = {2, 1}, int64[1] t = {3}> { e = Expand(x, s) y = Expand(e, t) }",
        "cover",
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
