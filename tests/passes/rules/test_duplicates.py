from tests.passes.cases import each, fires, misses

CASES = [
    fires(
        "common_subexpression",
        "(float[N] x, float[N] v) => (y) { a = Add(x, v) b = Add(v, x) y = Mul(a, b) }",
        "Add Mul",
    ),
    fires(
        "common_subexpression", "(float[N] x) => (a, b) { a = Abs(x) b = Abs(x) }", "Abs Identity"
    ),
    fires(
        "common_subexpression",
        """(float[2] x, bool c) => (a, y) { a = Abs(x) y = If(c) <
        then_branch = t () => (float[2] p) { b = Abs(x) p = Neg(b) },
        else_branch = e () => (float[2] q) { q = Neg(x) }> }""",
        "Abs If Neg Neg",
    ),
    misses(
        "common_subexpression",
        """(float[2] x, bool c) => (y, a, e) { e = Exp(x) y = If(c) <
        then_branch = t () => (float[2] p) { t = Abs(x) p = Neg(t) },
        else_branch = e () => (float[2] q) { u = Abs(x) q = Relu(u) }> a = Abs(x) }""",
        unless=("Exp", "Abs"),
    ),
    misses(
        "common_subexpression",
        "(float[N] x, float[N] v) => (a, b) { a = Sub(x, v) b = Sub(v, x) }",
        unless=("Sub", "Add"),
    ),
    misses(
        "common_subexpression",
        "(float[5] x) => (a, b) { a = LeakyRelu<alpha = 0.0>(x) b = LeakyRelu<alpha = -0.0>(x) }",
        unless=("-0.0", "0.0"),
    ),
    misses(
        "common_subexpression",
        "(float[N] x) => (a, b) { a = RandomUniformLike<seed = 1.0>(x) b = RandomUniformLike<seed = 1.0>(x) }",
        unless=("RandomUniformLike<seed = 1.0>", "Abs"),
    ),
    fires(
        "same_sizes",
        "(float[N, M] x) => (y) { e = Exp(x) a = Shape(x) b = Shape(e) y = Add(a, b) }",
        "Shape Add",
    ),
    misses(
        "same_sizes",
        "(float[?] x, float[?] v) => (y) { a = Shape(x) b = Shape(v) y = Add(a, b) }",
        unless=("?", "N"),
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
