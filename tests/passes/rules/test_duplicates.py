import graphopt
from tests.passes.cases import each, fires, misses
from tests.support import operators, parse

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
TWICE = "(float[N, 4] x) => (y) { a = com.microsoft.FastGelu(x) b = com.microsoft.FastGelu(x) y = Mul(a, b) }"
RUNTIME = ', "com.microsoft": 1'
CASES += [
    fires("common_subexpression", TWICE, "FastGelu Mul", domains=RUNTIME),
    fires(
        "common_subexpression",
        TWICE.replace("com.microsoft.FastGelu", "ai.onnx.ml.Binarizer"),
        "Binarizer Mul",
        domains=', "ai.onnx.ml": 3',
    ),
    misses(
        "common_subexpression",
        TWICE.replace("FastGelu(x) y", "Gelu(x) y"),
        unless=(".Gelu", ".FastGelu"),
        domains=RUNTIME,
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()


def test_a_random_operator_of_the_runtime_keeps_its_twin():
    model = parse(TWICE.replace("FastGelu(x)", "BiasDropout(x, k)"), domains=RUNTIME, k=(4,))
    assert operators(graphopt.optimize(model, check=False)) == "BiasDropout BiasDropout Mul"
