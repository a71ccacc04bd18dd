from tests.passes.cases import declines, each, fires


def clips(body):
    return f"(float[N, 9] x) => (y) <float a = {{-1}}, float b = {{-0.5}}, float c = {{0.5}}, float d = {{1}}> {{ {body} }}"


CASES = [
    fires("clip_chain", clips("t = Relu(x) y = Clip(t, c)"), "Clip"),
    declines("clip_chain", clips("t = Clip(x, c, d) y = Clip(t, a, b)"), "overlap"),
    fires("clip_chain", clips("t = Clip(x, a, c) y = Relu(t)"), "Clip"),
    fires(
        "clip_chain",
        "(float[N] x) => (y) { t = Clip<max = 0.5>(x) y = Clip<min = -0.5>(t) }",
        "Clip",
        opset=10,
    ),
    declines("clip_chain", clips("t = Clip(x, d, a) y = Relu(t)"), "cross"),
    declines(
        "clip_chain",
        "(float[N] x, float top) => (y) { t = Relu(x) y = Clip(t, top) }",
        "finite constant",
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
