from tests.passes.cases import declines, each, fires

CUTS = "<int64[1] back = {-3}, int64[1] zero = {0}, int64[1] end = {9223372036854775807}, int64[1] time = {2}>"
PLAIN = f"(float[B, 4, 5] x) => (y) {CUTS} "
NEWEST = {"opset": 27, "weights": {"w": (4, 1, 4), "bias": (4,)}}


def with_state(nodes):
    return f"(float[B, 4, 5] x, float[B, 4, 3] old) => (y, new) {CUTS} {{ j = Concat<axis = 2>(old, x) {nodes} }}"


CASES = [
    fires(
        "fuse_causal_conv_state",
        with_state("new = Slice(j, back, end, time) y = Conv<group = 4>(j, w, bias)"),
        "CausalConvWithState",
        **NEWEST,
    ),
    declines(
        "fuse_causal_conv_state",
        with_state("new = Slice(j, zero, back, time) y = Conv<group = 4>(j, w)"),
        "something else reads",
        **NEWEST,
    ),
    declines(
        "fuse_causal_conv_state",
        with_state("new = Slice(j, back, end, time) y = Conv<group = 4, pads = [0, 1]>(j, w)"),
        "the Conv pads",
        **NEWEST,
    ),
    fires(
        "fuse_causal_conv",
        PLAIN + "{ y = Conv<group = 4, pads = [3, 0]>(x, w) }",
        "CausalConvWithState",
        **NEWEST,
    ),
    fires(
        "fuse_causal_conv",
        PLAIN + "{ c = Conv<group = 4, pads = [3, 3]>(x, w) y = Slice(c, zero, back, time) }",
        "CausalConvWithState",
        **NEWEST,
    ),
    declines(
        "fuse_causal_conv",
        PLAIN + "{ y = Conv<group = 4, pads = [3, 3]>(x, w) }",
        "not one for each token",
        **NEWEST,
    ),
    declines(
        "fuse_causal_conv",
        PLAIN + "{ y = Conv<group = 4, pads = [6, 0], dilations = [2]>(x, w) }",
        "dilation",
        **NEWEST,
    ),
    fires(
        "silu_into_causal_conv",
        with_state("c, new = CausalConvWithState(x, w, bias, old) s = Sigmoid(c) y = Mul(s, c)"),
        "CausalConvWithState",
        **NEWEST,
    ),
    declines(
        "silu_into_causal_conv",
        with_state("new, n = CausalConvWithState(x, w) s = Sigmoid(new) y = Mul(s, new)"),
        "needed too",
        **NEWEST,
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
