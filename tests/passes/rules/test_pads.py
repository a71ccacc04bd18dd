from tests.passes.cases import declines, each, fires


def padded(pads, rest, fill=0, mode="constant"):
    return f"""(float[N, 2, 5] x) => (y) <int64[6] p = {{{pads}}}, float fill = {{{fill}}}>
        {{ t = Pad<mode = "{mode}">(x, p, fill) y = {rest} }}"""


SPATIAL, W = "0, 0, 1, 0, 0, 2", {"w": (3, 2, 2)}
CASES = [
    fires("pad_chain", padded(SPATIAL, "Pad(t, p, fill)", fill=2), "Pad"),
    declines("pad_chain", padded(SPATIAL, "Pad(t, p)", fill=2), "fill values differ"),
    declines("pad_chain", padded("0, 0, -1, 0, 0, 1", "Pad(t, p)"), "crops"),
    fires(
        "pad_into_conv",
        padded(SPATIAL, "Conv<pads = [2, 0], strides = [2]>(t, w)"),
        "Conv",
        weights=W,
    ),
    fires("pad_into_conv", padded(SPATIAL, 'Conv<auto_pad = "VALID">(t, w)'), "Conv", weights=W),
    declines(
        "pad_into_conv",
        padded(SPATIAL, 'Conv<auto_pad = "SAME_UPPER">(t, w)'),
        "its own padding",
        weights=W,
    ),
    declines("pad_into_conv", padded(SPATIAL, "Conv(t, w)", fill=1.5), "zeros", weights=W),
    declines(
        "pad_into_conv",
        padded(SPATIAL, "Conv(t, w)", mode="reflect"),
        "fill with a number",
        weights=W,
    ),
    declines(
        "pad_into_conv",
        padded("0, 1, 0, 0, 0, 0", "Conv(t, w)"),
        "spatial axes alone",
        weights={"w": (1, 3, 1)},
    ),
    fires(
        "pad_into_average_pool",
        padded(SPATIAL, "AveragePool<kernel_shape = [3]>(t)"),
        "AveragePool",
    ),
    declines(
        "pad_into_average_pool", padded(SPATIAL, "AveragePool<kernel_shape = [2]>(t)"), "wholly"
    ),
    declines(
        "pad_into_average_pool",
        padded(SPATIAL, "AveragePool<kernel_shape = [4], pads = [1, 1]>(t)"),
        "out of the average",
    ),
]
POOL = "MaxPool<kernel_shape = [3], strides = [2]>(t)"
CASES += [
    fires("pad_into_max_pool", padded(SPATIAL, POOL, fill="-inf"), "MaxPool"),
    fires(
        "pad_into_max_pool",
        padded(SPATIAL, POOL).replace("t = Pad", "r = Relu(x) t = Pad").replace("(x, p", "(r, p"),
        "Relu MaxPool",
    ),
    fires(
        "pad_into_max_pool", padded(SPATIAL, POOL, fill=-128).replace("float", "int8"), "MaxPool"
    ),
    declines("pad_into_max_pool", padded(SPATIAL, POOL), "this fill"),
    declines(
        "pad_into_max_pool",
        padded(SPATIAL, "MaxPool<kernel_shape = [2]>(t)", fill="-inf"),
        "wholly",
    ),
    declines(
        "pad_into_max_pool",
        padded(SPATIAL, POOL.replace("strides", "dilations"), fill="-inf"),
        "dilated",
    ),
    declines(
        "pad_into_max_pool",
        padded(SPATIAL, POOL, fill="-inf").replace("y = ", "top, y = "),
        "indices",
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
