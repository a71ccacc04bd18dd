import numpy as np

from tests.passes.cases import declines, each, fires, misses

BLOCK = """(float[N, 4] x) => (y) { h = LayerNormalization(x, gain, shift) a = Gemm<transB = 1>(h, up, wide) r = Relu(a)
    d = Gemm(r, down, narrow) y = Add(d, h) }"""
WEIGHTS = {"gain": (4,), "shift": (4,), "up": (6, 4), "wide": (6,), "down": (6, 4), "narrow": (4,)}
TAKEN = """(float[N, 4] x, float[N, 6] r) => (y) { h = LayerNormalization(x, gain) s = Sub(h, narrow) d = Gemm(r, down, narrow) y = Add(s, d) }"""
BOTH = {"weights": WEIGHTS, "also": ("residual_into_gemm",)}
CASES = [
    fires("residual_bias_into_norm", BLOCK, "LayerNormalization Gemm Relu Gemm", **BOTH),
    fires(
        "residual_bias_into_norm",
        BLOCK.replace(", shift", ""),
        "LayerNormalization Gemm Relu Gemm",
        **BOTH,
    ),
    declines(
        "residual_bias_into_norm",
        BLOCK,
        "too many bits",
        weights=WEIGHTS | {"narrow": np.float32([1, 500, 1, 1])},
    ),
    misses(
        "residual_bias_into_norm",
        BLOCK.replace("=> (y)", "=> (y, h)"),
        unless=("y, h", "y"),
        **BOTH,
    ),
    misses(
        "residual_bias_into_norm",
        BLOCK.replace("transB = 1", "transB = 1, alpha = 2.0"),
        unless=("2.0", "1.0"),
        **BOTH,
    ),
    fires("residual_into_gemm", TAKEN, "LayerNormalization Gemm", weights=WEIGHTS),
    declines(
        "residual_into_gemm",
        TAKEN.replace("LayerNormalization", "Mul"),
        "not a norm",
        weights=WEIGHTS,
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
