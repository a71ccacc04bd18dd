"""What an older opset lacks is written with what it has, for every size and special value."""

import re

import numpy as np
import onnx
import pytest

import graphopt
from tests.node_tests import invalidity, node_tests, verdict_on
from tests.support import (
    assert_equivalent,
    assert_same,
    feeds_for,
    make_feed,
    operators,
    parse,
    run,
)

IMAGE = "float[N, 2, H, W] x"
HEADS = "float[B, 4, S, 4] q, float[B, 2, T, 4] k"
CONSTANTS = {
    "one": np.array(1),
    "ones": np.array([1]),
    "ring": np.array([0, 0, 1, 2, 0, 0, 3, 0]),
    "cropped": np.array([0, 0, -1, 2, 0, 0, 3, -1]),
    "pair": np.array([1, 2]),
    "last": np.array([-1]),
    "sizes": np.array([5, 7]),
    "up": np.float32([1, 1, 2, 3]),
    "half": np.float32(0.5),
    "steps": np.float32([0.5, 0.25]),
    "zeros": np.uint8([100, 130]),
    "var": (2,),
    "w": (4,),
    "table": (8, 2),
}


def converted(before, opset):
    after = graphopt.optimize(before, opset=opset, check=False)
    assert after.opset_import[0].version == opset
    bare = onnx.ModelProto()
    bare.CopyFrom(after)
    del bare.graph.output[:]
    assert invalidity(bare) is None
    return after


# fmt: off
CASES = [
    (IMAGE, "y = Shape<start = 1, end = -1>(x)", 15, [9, 13]),
    (IMAGE, "y = Trilu<upper = 0>(x, one)", 14, [9, 13]),
    (IMAGE, 'y = Pad<mode = "wrap">(x, ring)', 19, [10, 17]),
    ("float[N, 2, 4, 5] x", 'y = Pad<mode = "wrap">(x, cropped)', 19, [13]),
    (IMAGE, "y = Pad(x, pair, half, last)", 18, [10, 13]),
    ("float[N, H, 2] x, float[H, N] z", "s = Shape(z) t = Concat<axis = 0>(s, pair) y = Reshape<allowzero = 1>(x, t)", 14, [13]),
    ("float[N, H] x, float[H, N] z", "s = Shape(z) y = Reshape<allowzero = 1>(x, s)", 14, [9, 13]),
    (IMAGE, "z, y = Split<axis = 2, num_outputs = 2>(x)", 18, [11, 13]),
    (IMAGE, "y = ArgMax<axis = 2, select_last_index = 1>(x)", 12, [11]),
    (IMAGE, "y = ReduceL1<noop_with_empty_axes = 1>(x)", 18, [13]),
    ("bool[N, H] x", "y = ReduceMin(x, last)", 20, [13]),
    (IMAGE, "y = CumSum<reverse = 1>(x, one)", 11, [10]),
    (IMAGE, "a = Add(one, one) y = CumProd<exclusive = 1>(x, a)", 26, [11, 17]),
    (IMAGE, "y = Round(x)", 11, [9]),
    (IMAGE, "z = Abs(x) y = Equal(x, z)", 11, [9]),
    (IMAGE, "y = IsInf<detect_negative = 0>(x)", 10, [7]),
    (IMAGE, "y = IsNaN(x)", 13, [7]),
    (IMAGE, "y = Pow(x, one)", 15, [11]),
    ("int64[N] x, int64[N] z", "a = Max(x, z) y = Clip(a, one)", 13, [9, 11]),
    ("int8[N] x, int8[N] z", "a = Mul(x, z) y = Relu(a)", 14, [11, 13]),
    ("int32[N] x, int32[N] z", "a = BitwiseXor(x, z) y = BitwiseNot(a)", 18, [11]),
    ("int64[N] i", "y = OneHot(i, ones, steps)", 11, [10]),
    ("float[2, 3, H] x, int64[2, 5, 1] i", "j = Mod(i, one) y = GatherND<batch_dims = 1>(x, j)", 12, [11]),
    ("float[N, 8, H, W] x", 'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', 13, [9]),
    (IMAGE, "y, z = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)", 22, [9, 17]),
    (IMAGE, "y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1>(x)", 19, [9, 22]),
    (IMAGE, "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 1], pads = [1, 0, 1, 1]>(x)", 19, [11]),
    (IMAGE, "y = LpPool<kernel_shape = [2, 2], dilations = [2, 1], p = 3>(x)", 18, [11]),
    (IMAGE, 'y = Resize<axes = [3, 2], mode = "cubic">(x, "", "", sizes)', 18, [11, 13]),
    (IMAGE, 'y = Resize<coordinate_transformation_mode = "half_pixel_symmetric", mode = "linear", antialias = 1>(x, "", up)', 19, [13]),
    (IMAGE, 'y = Resize(x, "", up)', 13, [7, 10]),
    (IMAGE, 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor">(x, half, up)', 11, [13]),
    (f"{IMAGE}, float[N, 3, 4, 2] g", 'y = GridSample<padding_mode = "reflection">(x, g)', 16, [11]),
    (f"{IMAGE}, float[N, 3, 4, 2] g", 'y = GridSample<mode = "cubic", align_corners = 1>(x, g)', 20, [13]),
    (IMAGE, "q = QuantizeLinear(x, steps, zeros) y = DequantizeLinear(q, steps, zeros)", 13, [10, 11]),
    (IMAGE, "y = BatchNormalization<training_mode = 0>(x, var, var, var, var)", 15, [7]),
    ("float[N, 4] x", "z, y, t = LayerNormalization(x, w)", 17, [9]),
    ("float[N, 4] x", "z, t, y = LayerNormalization(x, w)", 17, [13]),
    ("float[N, 4] x", "z, y = SimplifiedLayerNormalization(x, w)", 14, [13, 23]),
    ("float[B, S, 2, 3] x, float[2, 3, D] z", 'y = Einsum<equation = "abcd,cde->abe">(x, z)', 12, [11]),
    ("float[B, S, 2, 3] x, float[B, T, 2, 3] z", 'y = Einsum<equation = "...qhd,...khd->...hqk">(x, z)', 12, [9]),
    ("float[N, N, H] x, float[H] z, float[N] t", 'y = Einsum<equation = "iij,j,k">(x, z, t)', 12, [11]),
    ("float[N, 12, 1] x", "y = DFT<onesided = 1>(x)", 17, [11]),
    ("float[N, 6, 3, 2] x", "y = DFT<inverse = 1>(x, \"\", one)", 20, [13]),
    ("float[N, 20, 1] x", "a = Add(one, one) y = STFT(x, a, w)", 17, [11]),
    (HEADS, "y = Attention<is_causal = 1, softcap = 2.0>(q, k, k)", 23, [9, 17]),
    (f"{HEADS}, bool[B, 1, S, T] m", "y = Attention(q, k, k, m)", 24, [13, 23]),
    (f"{HEADS}, float[B, 2, P, 4] p", 'z, y, t = Attention<is_causal = 1>(q, k, k, "", p, p)', 23, [17]),
    ("float[B, S, 12] x, int64[B, S] i", "j = Abs(i) y = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 4, interleaved = 1>(x, table, table, j)", 23, [17]),
    ("float[N, 2, 6, 3] c, float[N, 2, 2, 3] x, int64[N] i", "j = Abs(i) y = TensorScatter(c, x, j)", 24, [13]),
    (IMAGE, "y = ImageScaler<scale = 0.5, bias = [1.0, -2.0]>(x)", 7, [9, 21]),
    (IMAGE, "y = Crop<border = [1, 0, 0, 1]>(x)", 7, [9, 13]),
    (IMAGE, "y = Crop<border = [1, 1, 0, 0], scale = [2, 1]>(x)", 7, [13]),
    (IMAGE, "a = Affine<alpha = 2.0, beta = 1.0>(x) t = ScaledTanh<alpha = 2.0, beta = 0.5>(a) s = Scale<scale = 3.0>(t) y = ParametricSoftplus<alpha = 2.0, beta = 3.0>(s)", 7, [13]),
    (IMAGE, "y = ThresholdedRelu<alpha = 0.5>(x)", 7, [9, 13]),
    (IMAGE, "y = DynamicSlice(x, ones, last, last)", 7, [9, 13]),
    ("float[N, 2, 3, 4] x", "y = MeanVarianceNormalization<across_channels = 1>(x)", 7, [13]),
    ("float[N, 8, 2] x", "v = Abs(table) y = BatchNormalization<spatial = 0>(x, table, table, table, v)", 7, [9, 15]),
]
# fmt: on


@pytest.mark.parametrize(("inputs", "nodes", "opset", "targets"), CASES)
def test_the_results_stay(inputs, nodes, opset, targets):
    before = parse(f"({inputs}) => (y) {{ {nodes} }}", opset, **CONSTANTS)
    feeds = feeds_for(before)
    if re.search("Resize|wrap|GridSample|FT|Attention|Einsum", nodes):  # ONNX Runtime may crash.
        feeds = [feed for feed in feeds if all(x.size for x in feed.values())]
    elif "Pool" in nodes:
        feeds = [make_feed(before, (2, size, size + 1)) for size in range(3, 7)]
    for target in targets:
        assert_equivalent(before, converted(before, target), feeds)


@pytest.mark.parametrize("node", ["Expm1(x)", "Log1p(x)", "Mod(x, z)"])
def test_small_and_special_numbers_keep_their_digits(node):
    before = parse(f"(float[N] x, float[N] z) => (y) {{ y = {node} }}", 29)
    x = np.float32([0, -0.0, 1e-8, -1e-8, 1e-4, 0.3, -1, -3, 4, -4, 100, np.inf, -np.inf, np.nan])
    z = np.float32([2, -2, np.inf, -np.inf, 0])
    feed = {"x": x.repeat(len(z)), "z": np.tile(z, len(x))}
    with np.errstate(all="ignore"):
        (got,), (want,) = run(converted(before, 13), feed), run(before, feed, reference=True)
    np.testing.assert_allclose(got, want, rtol=1e-6)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


@pytest.mark.parametrize(
    ("axes", "op"), [([0, -1], "ReduceMean"), ([1], "ReduceLogSumExp"), ([3, 0], "Unsqueeze")]
)
def test_axes_may_be_an_input(axes, op):
    keep = "<keepdims = 0>" * (op != "Unsqueeze")
    before = parse(f"(float[N, H, 3] x, int64[{len(axes)}] a) => (y) {{ y = {op}{keep}(x, a) }}")
    feeds = [make_feed(before, sizes) | {"a": np.array(axes)} for sizes in [(2, 4), (1,)]]
    assert_equivalent(before, converted(before, 11), feeds)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("kind", ["float", "int8"])
@pytest.mark.parametrize(
    ("operands", "op"),
    [
        ("int64[N, K] i, {}[N, K] u", "ScatterElements<axis = -1,"),
        ("int64[K, 2, 1] i, {}[K, 2, H] u", "ScatterND<"),
        ("int64[K, 2] i, {}[K] u", "ScatterND<"),
    ],
)
def test_a_scatter_combines_repeated_indices(operands, op, kind, reduction):
    node = f'y = {op} reduction = "{reduction}">(x, i, u)'
    before = parse(f"({kind}[N, H] x, {operands.format(kind)}) => (y) {{ {node} }}", 18)
    after, random = converted(before, 11), np.random.default_rng(0)
    for sizes in [(3, 4, 9), (1, 1, 8), (1, 1, 7), (2, 5, 1), (3, 2, 0)]:
        feed, reach = make_feed(before, sizes), min(sizes[:2])
        feed["i"] = random.integers(-reach, reach, feed["i"].shape)
        if kind == "float":
            feed["x"][0, 0] = np.inf  # It must not reach any other element.
        assert_same(run(after, feed), run(before, feed, reference=True))


def test_a_mean_of_integers_is_refused():
    node = 'y = ScatterElements<reduction = "mean">(x, i, u)'
    before = parse(f"(int64[4] x, int64[2] i, int64[2] u) => (y) {{ {node} }}", 29)
    with pytest.raises(graphopt.UnsupportedError, match="no wider type"):
        converted(before, 21)


@pytest.mark.parametrize("opset", [11, 17])
def test_overlapping_blocks_are_summed_into_an_image_of_any_size(opset):
    node = "y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, image, block)"
    text = f"(float[N, 12, L] x, int64[2] image) => (y) {{ {node} }}"
    before = parse(text, 18, block=np.array([3, 2]))
    feeds = [
        make_feed(before, (2, (height // 2 + 1) * (width - 1)))
        | {"image": np.array([height, width])}
        for height, width in [(4, 5), (7, 3)]
    ]
    assert_equivalent(before, converted(before, opset), feeds)


def test_an_einsum_still_broadcasts_a_summed_size_of_1():
    before = parse('(float[2, K] x, float[L, 3] z) => (y) { y = Einsum<equation = "ab,bc">(x, z) }')
    feeds = [make_feed(before, sizes) for sizes in [(4, 4), (1, 4), (4, 1)]]
    assert_equivalent(before, converted(before, 9), feeds)


def test_a_row_of_the_lowest_mask_stays_as_onnx_runtime_has_it():
    before = parse(f"({HEADS}, float[S, T] m) => (y) {{ y = Attention(q, k, k, m) }}", 23)
    feed = make_feed(before, (3,))
    feed["m"][0], feed["m"][1] = np.finfo(np.float32).min, -np.inf
    assert_equivalent(before, converted(before, 17), [feed])


def test_a_negative_index_still_selects_nothing_in_a_newer_one_hot():
    before = parse(
        "(int64[3] i) => (y) { y = OneHot(i, n, v) }", 10, n=np.array([2]), v=np.float32([0, 1])
    )
    got = run(converted(before, 13), {"i": np.array([-1, 1, 2])})
    assert_same(got, [np.float32([[0, 0], [0, 1], [0, 0]])])


def test_a_scan_of_opset_8_keeps_its_batch():
    step = "s (float[2] a, float[2] e) => (float[2] t, float[2] o) { t = Add(a, e) o = Neg(t) }"
    scan = f'z, y = Scan<num_scan_inputs = 1, directions = [1], body = {step}>("", first, x)'
    before = parse(f"(float[N, 2] first, float[N, S, 2] x) => (y, z) {{ {scan} }}", 8)
    assert_equivalent(before, converted(before, 13), [make_feed(before, (3, 4))])


def test_four_bit_weights_take_a_byte_each_in_an_opset_without_them():
    weights = np.arange(-8, 8).reshape(8, 2).astype(onnx.helper.tensor_dtype_to_np_dtype(22))
    nodes = "d = DequantizeLinear<axis = 0, block_size = 4>(q, s) y = MatMul(x, d)"
    before = parse(f"(float[N, 8] x) => (y) {{ {nodes} }}", 21, q=weights, s=(2, 2))
    assert_equivalent(before, converted(before, 13))


def test_composites_are_expanded_after_an_unknown_operator():
    nodes = "a = Gelu(u) n = LayerNormalization(a, w) y = Mish(n)"
    text, gain = "(float[N, 4] x) => (y) {{ u = {}(x) {} }}", np.float32([1, 2, 3, 4])
    after = converted(parse(text.format("my.Op", nodes), 20, ', "my": 1', w=gain), 13)
    assert not {"Gelu", "LayerNormalization", "Mish"} & set(operators(after).split())
    after.graph.node[0].op_type, after.graph.node[0].domain = "Neg", ""
    assert_equivalent(parse(text.format("Neg", nodes), 20, w=gain), after)


def test_a_plugin_in_the_default_domain_is_kept():
    before = parse(
        "(float[N] x) => (float[N] y) { a = Softmax<axis = 0>(x) y = Plugin_TRT(a) }", 11
    )
    assert operators(graphopt.optimize(before, opset=13, check=False)) == "Softmax Plugin_TRT"


def test_a_refusal_names_the_models_own_node():
    before = parse("(bfloat16[N] x) => (y) { [act] y = Mish(x) }", 22)
    with pytest.raises(
        graphopt.UnsupportedError, match=r"Mish node 'act' \(its expansion needs Cast"
    ):
        graphopt.optimize(before, opset=11, check=False)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_sample_of_onnxs_node_tests(opset):
    """`benchmarks/opsets.py` takes them all."""
    right, sample = (
        0,
        [x for x in node_tests()[opset % 5 :: 12] if verdict_on(x.model, x)[0] == "right"],
    )
    for test in sample:
        try:
            result = graphopt.optimize(test.model, opset=opset, check=False)
        except graphopt.UnsupportedError:
            continue
        assert verdict_on(result, test) == ("right", ""), test.name
        right += 1
    assert right > 0.75 * len(sample)
