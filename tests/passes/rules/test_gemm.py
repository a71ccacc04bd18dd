from tests.passes.cases import declines, each, fires, misses


def product(x):
    return f"({x}) => (y) {{ p = MatMul(x, w) y = Add(c, p) }}"


FLAT = """(float[N, M, 3] x) => (y) <int64[2] rows = {-1, 3}, int64[1] width = {2}> { f = Reshape(x, rows) g = Gemm<transB = 1>(f, w, c)
    head = Shape<end = 2>(x) s = Concat<axis = 0>(head, width) y = Reshape<allowzero = 1>(g, s) }"""
CASES = [
    fires("matmul_add_to_gemm", product("float[N, 3] x"), "Gemm", weights={"w": (3, 2), "c": (2,)}),
    declines(
        "matmul_add_to_gemm",
        product("float[N, 2, 3] x"),
        "float matrices",
        weights={"w": (3, 2), "c": (2,)},
    ),
    declines(
        "matmul_add_to_gemm",
        product("float[3] x"),
        "float matrices",
        weights={"w": (3, 2), "c": (2,)},
    ),
    declines(
        "matmul_add_to_gemm", product("int32[2, 3] x, int32[3, 2] w, int32[2] c"), "float matrices"
    ),
    declines(
        "matmul_add_to_gemm",
        product("float[N, 3] x"),
        "enlarge",
        weights={"w": (3, 2), "c": (4, 2)},
    ),
    declines(
        "matmul_add_to_gemm",
        product("float[2, 3] x"),
        "enlarge",
        weights={"w": (3, 2), "c": (2, 1, 2)},
    ),
    fires(
        "transpose_into_gemm",
        "(float[3, N] x, float[2, 3] w) => (y) { a = Transpose(x) b = Transpose(w) y = MatMul(a, b) }",
        "Gemm",
    ),
    fires(
        "transpose_into_gemm",
        "(float[3, 3] x) => (y) { a = Transpose(x) y = Gemm<transB = 1>(x, a) }",
        "Gemm",
    ),
    misses(
        "transpose_into_gemm",
        "(float[3, 3] x) => (y) { a = Transpose<perm = [0, 1]>(x) y = MatMul(a, x) }",
        unless=("[0, 1]", "[1, 0]"),
    ),
    declines(
        "transpose_into_gemm",
        "(float[3, 3] x) => (y) { a = Transpose(x) y = MatMul(a, x) }",
        "opset 11",
        opset=9,
    ),
    fires("unflatten_matmul", FLAT, "MatMul Add", weights={"w": (2, 3), "c": (2,)}),
    declines(
        "unflatten_matmul",
        FLAT.replace("transB = 1", "transB = 1, alpha = 2.0"),
        "scales",
        weights={"w": (2, 3), "c": (2,)},
    ),
    declines(
        "unflatten_matmul",
        FLAT.replace("head, width", "width, head"),
        "leading sizes",
        weights={"w": (2, 3), "c": (2,)},
    ),
]
HEADS = "(float[N, M, 4] x) => (y) <int64[4] s = {0, 0, 2, 3}> { p = MatMul(x, w) h = Reshape(p, s) y = Add(h, c) }"


def dense(equation):
    return f'(float[N, 3, 4] x) => (y) {{ y = Einsum<equation = "{equation}">(x, w) }}'


CASES += [
    fires(
        "einsum_to_matmul",
        dense("abc,cde->abde"),
        "MatMul Reshape",
        weights={"w": (4, 2, 3)},
        also=("same_shape",),
    ),
    fires(
        "einsum_to_matmul",
        dense("abc,dcb->ad"),
        "Reshape MatMul",
        weights={"w": (2, 4, 3)},
        also=("same_shape",),
    ),
    fires(
        "einsum_to_matmul",
        dense("...c,dc->...d"),
        "MatMul",
        weights={"w": (2, 4)},
        also=("same_shape",),
    ),
    declines("einsum_to_matmul", dense("abc,cd->bad"), "not a dense layer", weights={"w": (4, 2)}),
    declines(
        "einsum_to_matmul", dense("abc,bcd->abd"), "not a dense layer", weights={"w": (3, 4, 2)}
    ),
    misses(
        "einsum_to_matmul",
        dense("abc,cd->abd"),
        unless={"weights": {"w": (4, 2)}},
        weights={"w": (1, 2)},
    ),
    fires("bias_before_reshape", HEADS, "MatMul Add Reshape", weights={"w": (4, 6), "c": (2, 3)}),
    declines(
        "bias_before_reshape", HEADS, "along each row", weights={"w": (4, 6), "c": (1, 1, 1, 2, 3)}
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
