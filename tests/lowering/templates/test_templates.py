"""Products, convolutions, pooling, resampling and attention."""

import ml_dtypes
import numpy as np
import pytest
import torch

import graphopt
from tests.lowering.support import assert_kernels_agree, kinds
from tests.support import assert_same, make_feed, parse, run

RNG = np.random.default_rng(0)
IMAGE = "float[N, 4, H, W] x"


@pytest.mark.parametrize(
    ("node", "weights", "kind"),
    [
        ("Conv<pads = [1, 0, 2, 1], strides = [2, 1]>", (6, 4, 3, 2), "conv"),
        ('Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>', (6, 4, 2, 3), "conv"),
        ("Conv<group = 2, dilations = [2, 1]>", (20, 2, 2, 3), "conv"),
        ("Conv<group = 4, pads = [2, 2, 2, 2]>", (8, 1, 5, 5), "pointwise"),
        (
            "ConvTranspose<strides = [2, 3], pads = [1, 0, 1, 2], output_padding = [1, 0]>",
            (4, 6, 4, 3),
            "conv pointwise",
        ),
        (
            "ConvTranspose<strides = [2, 1], dilations = [3, 2], group = 2>",
            (4, 9, 2, 2),
            "conv pointwise",
        ),
        (
            'ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER", group = 4>',
            (4, 1, 3, 3),
            "pointwise",
        ),
    ],
)
def test_convolution(node, weights, kind):
    model = parse(f"({IMAGE}) => (y) {{ c = {node}(x, w) y = Relu(c) }}", w=weights)
    assert kinds(model) == kind
    assert_kernels_agree(model, (2, 7, 6), (1, 3, 20))


@pytest.mark.parametrize("plane", ["T", "D, 3, W"])
def test_convolution_in_one_and_three_dimensions(plane):
    kernel = (2,) * len(plane.split())
    model = parse(
        f"(float[N, 3, {plane}] x) => (y) {{ y = Conv(x, w, b) }}", w=(5, 3, *kernel), b=(5,)
    )
    assert_kernels_agree(model, (2, 9, 4))


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1>(x)",
        "r = Round(x) m, y = MaxPool<kernel_shape = [2, 3], dilations = [2, 1], storage_order = 1>(r)",
        "y = AveragePool<kernel_shape = [4, 3], strides = [2, 3], pads = [1, 2, 0, 1], ceil_mode = 1>(x)",
        "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)",
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)",
        "y = LpPool<kernel_shape = [2, 2], p = 3>(x)",
        'y = Resize(x, "", twice)',
        'y = Resize<mode = "linear">(x, "", twice)',
        'y = Resize<mode = "cubic", exclude_outside = 1>(x, "", twice)',
        'y = Resize<mode = "linear", antialias = 1>(x, "", half)',
        'y = Resize<axes = [2, 3], nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, "", "", size)',
        'y = Resize<axes = [2, 3], mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", "", size)',
    ],
)
def test_windows(body):
    constants = (
        "float[4] twice = {1, 1, 2, 2}, float[4] half = {1, 1, 0.5, 0.5}, int64[2] size = {9, 3}"
    )
    assert_kernels_agree(
        parse(f"({IMAGE}) => (y) <{constants}> {{ {body} }}", 19), (2, 7, 6), (1, 4, 21)
    )


@pytest.mark.parametrize(
    ("equation", "inputs"),
    [
        ("bij,bjk->bik", "float[B, 3, N] a, float[B, N, 20] b"),
        ("bhqd,qkd->bhqk", "float[B, 2, N, 5] a, float[N, 4, 5] b"),
        ("...ij,j", "float[B, 2, N, 5] a, float[5] b"),
        ("ii,jk->ij", "float[N, N] a, float[3, B] b"),
        ("ij,jk,kl", "float[N, 3] a, float[3, B] b, float[B, 2] c"),
        ("ij,jk", "int64[N, 3] a, int64[3, B] b"),
        ("ij,jk", "double[N, 30] a, double[30, B] b"),
    ],
)
def test_einsum(equation, inputs):
    names = ", ".join("abc"[: equation.count(",") + 1])
    assert_kernels_agree(
        parse(f'({inputs}) => (y) {{ y = Einsum<equation = "{equation}">({names}) }}'), (2, 6)
    )


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
def test_integer_products_are_exact(left, right):
    def numbers(dtype, *shape):
        return RNG.integers(0, 256, shape).astype(dtype)

    weights = {
        "w": numbers(right, 70, 9),
        "u": numbers(right, 5, 3, 2, 2),
        "q": numbers(right, 9),
        "r": numbers(right),
    }
    model = parse(
        f"""({left.__name__}[2, 3, N, 70] x, {left.__name__} p) => (y, z) {{
        y = MatMulInteger(x, w, p, q) z = ConvInteger<pads = [1, 0, 1, 1]>(x, u, p, r) }}""",
        **weights,
    )
    feed = {"x": numbers(left, 2, 3, 4, 70), "p": numbers(left)}
    assert kinds(model) == "gemm conv"
    results = graphopt.compile(model, backend="triton", fallback=False).run(feed)
    assert_same(list(results.values()), run(model, feed, reference=True))


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
        "y = QuantizeLinear<axis = 1>(x, var)",
        "q, t, p = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, p) c = Cast<to = 1>(m) y = Mul(c, t)",
        "q = QuantizeLinear(x, s, z) y = QLinearMatMul(q, s, z, w, s, o, t1, z)",
        "q = QuantizeLinear(x, s, z) y = QLinearConv<pads = [1, 1, 1, 1]>(q, s, z, u, var, o, t1, z, b)",
    ],
)
def test_quantized(body):
    model = parse(
        f"(float[N, 4, H, 8] x) => (y) <float s = {{0.02}}, float t1 = {{0.11}}, uint8 z = {{100}}, int8 o = {{0}}> {{ {body} }}",
        var=(4,),
        w=np.arange(-20, 20, dtype=np.int8).reshape(8, 5),
        u=(np.arange(144) % 7 - 3).astype(np.int8).reshape(4, 4, 3, 3),
        b=np.int32([5, -300, 0, 70]),
    )
    assert_kernels_agree(model, (2, 3))


HEADS = "float[B, 4, S, 24] q, float[B, 2, T, 24] k, float[B, 2, T, 8] v"


@pytest.mark.parametrize(
    ("node", "more"),
    [
        ("Attention(q, k, v)", ""),
        ("Attention<is_causal = 1, scale = 0.5>(q, k, v)", ""),
        ("Attention(q, k, v, m)", ", bool[B, 1, S, T] m"),
        ("Attention<softcap = 2.0>(q, k, v, m)", ", float[S, 2] m"),
        ("Attention<left_window_size = 9, right_window_size = 1>(q, k, v)", ""),
        ('Attention<is_causal = 1>(q, k, v, "", "", "", n)', ", int64[B] n"),
    ],
)
def test_attention(node, more):
    model = parse(f"({HEADS}{more}) => (y) {{ y = {node} }}", 25)
    assert kinds(model) == "attention"
    assert_kernels_agree(model, (2, 3, 2), (1, 70, 130), reference=True)


def test_attention_extends_its_cache():
    model = parse(
        f"""({HEADS}, float[B, 2, P, 24] a, float[B, 2, P, 8] b) => (y, c, d) {{
        y, c, d = Attention<is_causal = 1>(q, k, v, "", a, b) }}""",
        24,
    )
    assert_kernels_agree(model, (2, 1, 1, 70), (1, 20, 20, 0), (1, 3, 3, 5), reference=True)


def test_rotary_embedding_is_computed_inside_attention():
    model = parse(
        """(float[B, 2, S, 16] x, float[B, S, 8] c, float[B, S, 8] s) => (y) {
        r = RotaryEmbedding(x, c, s) y = Attention(r, r, x) }""",
        24,
    )
    assert kinds(model) == "attention"
    assert_kernels_agree(model, (2, 9))


def test_bfloat16_agrees_with_float32_on_the_same_numbers():
    text = """({0}[B, 2, S, 16] x, {0}[16, 16] w) => (y) {{ p = MatMul(x, w) a = Attention(x, x, p)
        e = Sigmoid(a) s = Softmax(e) y = Add(s, a) }}"""
    narrow, wide = (parse(text.format(kind), 24) for kind in ("bfloat16", "float"))
    feed = {name: x.astype(ml_dtypes.bfloat16) for name, x in make_feed(wide, (2, 20)).items()}
    (wanted,) = run(wide, {name: x.astype(np.float32) for name, x in feed.items()})
    program = graphopt.compile(narrow, backend="triton", fallback=False)
    result = program.run(feed)["y"]
    assert result.dtype == ml_dtypes.bfloat16
    assert_same(result.astype(np.float32), wanted, tolerance=2**-7)
    tensors = {name: torch.from_numpy(x.astype(np.float32)).bfloat16() for name, x in feed.items()}
    assert_same(program.run(tensors)["y"].float().numpy(), result.astype(np.float32), exact=True)
