from tests.passes.cases import declines, each, fires

BRANCH = """(float[3] x, bool flag) => (y) <bool yes = {1}, bool no = {0}> {
    first = If(CONDITION) <
        then_branch = a () => (float[3] r) <float[3] k = {1, 2, 3}> { t = Add(x, k) r = Abs(t) },
        else_branch = b () => (float[3] r) { r = Neg(x) }>
    y = If(OTHER) <
        then_branch = c () => (float[3] r) { r = Exp(first) },
        else_branch = d () => (float[3] r) <float[3] k = {-4, 5, 6}> { t = Mul(first, k) r = Relu(t) }> }"""
CALLS = """(float[3] x) => (a, b) { a = local.Act<slope = 0.5, gain = -3.0>(x) b = local.Act<slope = 0.25>(x) }
    <domain: "local", opset_import: ["": 18]>
    Act <slope, gain: float = 2.0> (v) => (out) {
        g = Constant<value_float: float = @gain>() leaky = LeakyRelu<alpha: float = @slope>(v) out = Mul(leaky, g) }"""
NESTED = """(float[3] x, bool flag) => (y) { y = local.Outer<slope = 0.5>(x, flag) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Outer <slope> (v, c) => (out) { out = If(c) <
        then_branch = a () => (float[3] r) { r = local.Inner<alpha: float = @slope>(v) },
        else_branch = b () => (float[3] r) { r = local.Inner(v) }> }
    <domain: "local", opset_import: ["": 18]>
    Inner <alpha> (v, low) => (out) { t = Elu<alpha: float = @alpha>(v) out = Clip(t, low) }"""
OLDER = """(float[2, 2, 2] x) => (y) { y = local.Soft(x) }
    <domain: "local", opset_import: ["": 11]> Soft (v) => (out) { out = Softmax(v) }"""
LOCAL = {"domains": ', "local": 1'}
CASES = [
    fires(
        "constant_branch",
        BRANCH.replace("CONDITION", "yes").replace("OTHER", "no"),
        "Add Abs Mul Relu",
    ),
    declines(
        "constant_branch", BRANCH.replace("CONDITION", "flag").replace("OTHER", "flag"), "not known"
    ),
    fires("inline_function", CALLS, "LeakyRelu Mul LeakyRelu Mul", **LOCAL),
    fires("inline_function", NESTED, "If Elu Clip Elu Clip", **LOCAL),
    declines("inline_function", OLDER, "another version", reference=True, **LOCAL),
]


@each(CASES)
def test_rule(case):
    case.verify()
