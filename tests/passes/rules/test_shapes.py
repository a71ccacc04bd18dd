from tests.passes.cases import declines, each, fires, misses

PICK = "(float[N, M, 3] x) => (y) <int64 i = {1}, int64[1] front = {0}> { e = Exp(x) s = Shape(e) m = Gather(s, i) y = Unsqueeze(m, front) }"
SHUFFLE = """(float[N] x) => (y) <int64[3] k = {1, 2, 3}, int64[2] square = {2, 2}, int64[1] flat = {-1}>
    { n = Shape(x) c = Concat<axis = 0>(n, k) r = Reshape(c, square) t = Transpose(r) y = Reshape(t, flat) }"""
CASES = [
    fires("read_sizes_directly", PICK, "Shape"),
    declines(
        "read_sizes_directly",
        PICK.replace("Exp(x)", "Identity(x)").replace("Shape(e)", "Shape(x)"),
        "opset 15",
        opset=14,
    ),
    fires("concatenate_sizes", SHUFFLE, "Shape Concat"),
    declines(
        "concatenate_sizes",
        "(float[N, M] x) => (y) <int64[2] i = {1, 0}> { s = Shape(x) y = Gather(s, i) }",
        "at hand",
    ),
    fires(
        "shape_before_elementwise",
        "(float[] x) => (y) <float k = {2}> { a = Exp(x) b = Mul(k, a) y = Shape(b) }",
        "Shape",
    ),
    declines(
        "shape_before_elementwise",
        "(float[N] x, float[M] v) => (y) { a = Add(x, v) y = Shape(a) }",
        "no operand",
    ),
    fires(
        "shape_of_filled",
        "(int64[2] x) => (y) { s = Abs(x) z = ConstantOfShape(s) t = Shape(z) y = Neg(t) }",
        "Abs Neg",
    ),
    misses(
        "shape_of_filled",
        "(int64[2] x) => (y) { s = Abs(x) z = ConstantOfShape(s) y = Shape<start = 1>(z) }",
        unless=("<start = 1>", ""),
    ),
]
COUNT = """(float[N, M] x) => (y) <int64 zero = {0}, int64 one = {1}> { s = Shape(x) n = Gather(s, zero) m = Gather(s, one) y = Mul(n, m) }"""
CASES += [
    fires("count_elements", COUNT, "Size"),
    misses("count_elements", COUNT.replace("N, M", "N, M, 2"), unless=("M, 2", "M")),
]


@each(CASES)
def test_rule(case):
    case.verify()
