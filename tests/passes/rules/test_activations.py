from tests.passes.cases import declines, each, fires, misses


def written(body, kind="float"):
    numbers = {
        "half": 0.5,
        "one": 1,
        "three": 3,
        "six": 6,
        "zero": 0,
        "root": 1.4142135,
        "inverse": -0.70710678,
        "cubic": 0.044715,
        "slope": 0.7978845608,
        "near": 1.4142,
    }
    constants = ", ".join(f"{kind} {name} = {{{number}}}" for name, number in numbers.items())
    return f"({kind}[N, 5] x) => (y) <{constants}> {{ {body} }}"


ERF = "d = Div(x, root) e = Erf(d) g = Add(e, one) m = Mul(x, g) y = Mul(m, half)"
TANH = """h = Mul(x, half) p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) u = Mul(s, slope) t = Tanh(u) g = Add(t, one) y = Mul(h, g)"""
TIDY = {"opset": 24, "also": ("constant_chain", "neutral_operand")}
CASES = [
    fires("fuse_gelu", written(ERF), "Gelu", **TIDY),
    fires(
        "fuse_gelu",
        written("d = Mul(inverse, x) e = Erf(d) g = Sub(one, e) h = Mul(half, x) y = Mul(g, h)"),
        "Gelu",
        **TIDY,
    ),
    fires("fuse_gelu", written(TANH), "Gelu", **TIDY),
    fires(
        "fuse_gelu",
        written(
            "q = Mul(x, x) c = Mul(q, cubic) s = Add(c, one) v = Mul(x, slope) u = Mul(v, s) t = Tanh(u) k = Mul(t, half) g = Add(k, half) y = Mul(x, g)"
        ),
        "Gelu",
        **TIDY,
    ),
    declines("fuse_gelu", written(ERF.replace("root", "near")), "not GELU's", **TIDY),
    declines("fuse_gelu", written(ERF.replace("one", "three")), "not GELU's", **TIDY),
    misses("fuse_gelu", written(ERF), unless={"opset": 20}, opset=18),
    fires("fuse_swish", written("s = Sigmoid(x) y = Mul(s, x)"), "Swish", **TIDY),
    fires("fuse_swish", written("u = Mul(x, root) s = Sigmoid(u) y = Mul(x, s)"), "Swish", **TIDY),
    declines(
        "fuse_swish",
        written("u = Add(x, one) s = Sigmoid(u) y = Mul(x, s)"),
        "multiple of x",
        **TIDY,
    ),
    declines("fuse_swish", written("s = Sigmoid(x) y = Mul(s, x)", "double"), "this type", **TIDY),
    fires(
        "fuse_hard_swish",
        written("s = HardSigmoid<alpha = 0.16666667>(x) y = Mul(x, s)"),
        "HardSwish",
        **TIDY,
    ),
    fires(
        "fuse_hard_swish",
        written("u = Add(x, three) c = Clip(u, zero, six) m = Mul(x, c) y = Div(m, six)"),
        "HardSwish",
        **TIDY,
    ),
    declines(
        "fuse_hard_swish", written("s = HardSigmoid(x) y = Mul(x, s)"), "not HardSwish's", **TIDY
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
