import numpy as np

from tests.passes.cases import declines, each, fires, misses


def stats(n):
    return dict.fromkeys(("gain", "shift", "mean", "var"), (n,))


def layer(first, second, x="float[N, 4, 5] x", outputs="y"):
    return f"({x}) => ({outputs}) {{ t = {first} {second} }}"


NORM, ROWS = "y = BatchNormalization<epsilon = 0.1>(t, gain, shift, mean, var)", "float[N, 4] x"
CONV, DENSE = {"w": (6, 4, 2), "c": (6,)}, {"w": (4, 6), "c": (6,)}
INTO, PROJECT = "channel_constant_into_weights", "u = Add(c, t) y = Div(u, k)"
UNFOLDED = "(float[N, 3, H, 3] x) => (y) { r = Relu(x) m = Mul(r, s) y = Sub(m, t) }"
CASES = [
    fires(
        "fuse_batch_norm",
        UNFOLDED,
        "Relu BatchNormalization",
        weights={"s": (3, 1, 1), "t": (1, 3, 1, 1)},
    ),
    declines("fuse_batch_norm", UNFOLDED, "by channel", weights={"s": (3, 1, 1), "t": (3,)}),
    fires("batch_norm_into_weights", layer("Conv(x, w, c)", NORM), "Conv", weights=CONV | stats(6)),
    fires(
        "batch_norm_into_weights",
        layer("ConvTranspose<group = 2>(x, w)", NORM),
        "ConvTranspose",
        weights={"w": (4, 3, 2)} | stats(6),
    ),
    fires(
        "batch_norm_into_weights",
        layer("Gemm<alpha = 2.0>(x, w, c)", NORM, ROWS),
        "Gemm",
        weights=DENSE | stats(6),
    ),
    fires(
        "batch_norm_into_weights",
        layer("Conv(x, w, c)", NORM + " z = Conv(x, w, c)", outputs="y, z"),
        "Conv Conv",
        weights=CONV | stats(6),
    ),
    declines(
        "batch_norm_into_weights",
        layer("Conv(x, w)", NORM + " z = Conv(x, w)", "float[1, 40, 5] x", "y, z"),
        "shared",
        weights={"w": (40, 40, 1)} | stats(40),
    ),
    declines(
        "batch_norm_into_weights",
        layer(
            "Conv(x, w, c)",
            NORM.replace("y =", "y, m, v =").replace("<", "<training_mode = 1, "),
            "float[2, 4, 5] x",
        ),
        "own statistics",
        weights=CONV | stats(6),
    ),
    misses(
        "batch_norm_into_weights",
        layer("Conv(x, w, c)", NORM, outputs="t, y"),
        unless=("(t, y)", "(y)"),
        weights=CONV | stats(6),
    ),
    fires(
        INTO,
        layer("Conv(x, w)", "u = Sub(t, k) y = Mul(k, u)"),
        "Conv",
        weights=CONV | {"k": (6, 1)},
    ),
    fires(
        INTO,
        layer("Gemm<transB = 1>(x, w)", "y = Div(t, k)", ROWS),
        "Gemm",
        weights={"w": (6, 4), "k": (6,)},
    ),
    fires(INTO, layer("MatMul(x, w)", "y = Mul(t, k)"), "MatMul", weights={"w": (5, 3), "k": ()}),
    declines(
        INTO, layer("Conv(x, w)", "y = Mul(t, k)"), "another axis", weights=CONV | {"k": (4,)}
    ),
    declines(
        INTO, layer("Conv(x, w)", "y = Add(t, k)"), "enlarges", weights=CONV | {"k": (1, 1, 1, 1)}
    ),
    declines(
        INTO,
        layer("MatMul(x, w)", "y = Mul(t, k)", "float16[N, 1] x"),
        "fit their type",
        weights={"w": np.float16([[1000]]), "k": np.float16(100)},
    ),
    fires(
        "scale_into_projection",
        layer("MatMul(x, w)", PROJECT, "float[N, 2, 4] x"),
        "MatMul Add",
        weights=DENSE | {"k": ()},
    ),
    declines(
        "scale_into_projection",
        layer("MatMul(x, w)", PROJECT, "float[N, 2, 4] x"),
        "another axis",
        weights=DENSE | {"k": (2, 1)},
    ),
    fires(
        "channel_constant_into_batch_norm",
        layer("Relu(x)", NORM.replace("y =", "u =") + " v = Mul(u, k) y = Add(v, k)"),
        "Relu BatchNormalization",
        weights=stats(4) | {"k": (4, 1)},
    ),
    declines(
        "channel_constant_into_batch_norm",
        layer("Relu(x)", NORM.replace("y =", "u =") + " y = Mul(u, k)"),
        "another axis",
        weights=stats(4) | {"k": (5,)},
    ),
    fires(
        "zero_bias",
        layer("Conv(x, w, c)", "y = Neg(t)"),
        "Conv Neg",
        weights=CONV | {"c": np.zeros(6, np.float32)},
    ),
    declines(
        "zero_bias",
        layer("Gemm(x, w, c)", "y = Neg(t)", ROWS),
        "opset 11",
        opset=9,
        weights=DENSE | {"c": np.zeros(6, np.float32)},
    ),
]
SCORES = """(float[N, 3, 5] x, float[3, 3, 2] keys) => (y) <float root = {3}> { p = MatMul(x, w) q = Add(p, c)
    t = Transpose<perm = [1, 0, 2]>(q) s = MatMul(t, keys) y = Div(s, root) }"""
QUERY = {"w": (5, 3), "c": (3,)}
CASES += [
    fires(
        "batch_norm_into_weights",
        layer(
            "Gemm<alpha = 0.5, beta = -3.0, transB = 1>(x, w, c)",
            "y = BatchNormalization(t, gain, shift, mean, var)",
            "float[N, 4] x",
        ),
        "Gemm",
        weights={"w": (3, 4), "c": (1, 3)} | stats(3),
    ),
    fires(
        "channel_constant_into_weights",
        layer("Gemm<beta = 2.0>(x, w, c)", "y = Add(t, k)", "float[N, 4] x"),
        "Gemm",
        weights={"w": (4, 3), "c": (3,), "k": (3,)},
    ),
    fires(
        "input_scale_into_weights",
        layer("Mul(k, x)", "y = Conv<group = 2, pads = [1, 1]>(t, w)"),
        "Conv",
        weights={"k": (4, 1), "w": (6, 2, 3)},
    ),
    fires(
        "input_scale_into_weights",
        layer("Div(x, k)", "y = ConvTranspose<group = 2>(t, w)"),
        "ConvTranspose",
        weights={"k": (4, 1), "w": (4, 3, 2)},
    ),
    fires(
        "input_scale_into_weights",
        layer("Mul(x, k)", "y = MatMul(t, w)"),
        "MatMul",
        weights={"k": (5,), "w": (5, 5)},
    ),
    fires(
        "input_scale_into_weights",
        layer("Mul(x, k)", "y = Gemm<transB = 1>(t, w, k)", "float[N, 3] x"),
        "Gemm",
        weights={"k": (3,), "w": (3, 3)},
    ),
    declines(
        "input_scale_into_weights",
        layer("Mul(x, k)", "y = Conv(t, w)"),
        "another axis",
        weights={"k": (5,), "w": (6, 4, 3)},
    ),
    declines(
        "input_scale_into_weights",
        layer("Mul(x, k)", "y = Conv(t, w)", "float[N, 1, 5] x"),
        "enlarges",
        weights={"k": (4, 1), "w": (6, 4, 3)},
    ),
    declines(
        "input_scale_into_weights",
        layer("Mul(x, x)", "u = Mul(t, k) y = MatMul(u, w)"),
        "Gelu or a norm",
        weights={"k": (5,), "w": (5, 5)},
    ),
    fires(
        "scale_into_query",
        SCORES,
        "MatMul Add Transpose MatMul",
        weights=QUERY,
        also=("scale_into_projection",),
    ),
    declines("scale_into_query", SCORES.replace("Div", "Mul"), "overflow", weights=QUERY),
]


@each(CASES)
def test_rule(case):
    case.verify()
