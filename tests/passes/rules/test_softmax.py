from tests.passes.cases import declines, each, fires, misses


def written(end, axes="-1", shift="Sub(x, m)"):
    count = axes.count(",") + 1
    return f"""(float[N, 3, 4] x) => (y) <int64[{count}] axes = {{{axes}}}> {{
        m = ReduceMax(x, axes) s = {shift} e = Exp(s) t = ReduceSum(e, axes) {end} }}"""


def old(axes):
    return f"""(float[N, 3, 4] x) => (y) {{ m = ReduceMax<axes = {axes}>(x) s = Sub(x, m) e = Exp(s)
        t = ReduceSum<axes = {axes}>(e) y = Div(e, t) }}"""


RATIO, LOG = "y = Div(e, t)", "l = Log(t) y = Sub(s, l)"
CASES = [
    fires("fuse_softmax", written(RATIO), "Softmax"),
    fires("fuse_softmax", written("r = Reciprocal(t) y = Mul(r, e)", axes="1"), "Softmax"),
    fires("fuse_softmax", old([1, 2]), "Softmax", opset=11),
    declines("fuse_softmax", old([1]), "these axes", opset=11),
    declines("fuse_softmax", written(RATIO, axes="1, 2"), "these axes"),
    declines("fuse_softmax", written(RATIO, shift="Add(x, m)"), "overflows sooner"),
    fires("fuse_log_softmax", written(LOG), "LogSoftmax"),
    declines("fuse_log_softmax", written(LOG, shift="Neg(x)"), "overflows sooner"),
    misses(
        "fuse_log_softmax", written("l = Log(t) y = Sub(x, l)"), unless=("Sub(x, l)", "Sub(s, l)")
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
