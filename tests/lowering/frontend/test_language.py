"""ONNX Runtime's operators for language models, against its own CPU kernels."""

import numpy as np
import pytest

import graphopt
from tests.lowering.support import assert_kernels_agree, kinds, plan_of
from tests.support import assert_same, make_feed, operators, parse, run

MICROSOFT = ', "com.microsoft": 1'
ANGLES = np.arange(200, dtype=np.float32)[:, None] * np.geomspace(1, 0.01, 16, dtype=np.float32)


def group_query(how="", packed=False, tables=0, last="", inputs=""):
    operands = (
        "float[B, S, 256] q"
        if packed
        else "float[B, S, 128] q, float[B, S, 64] k, float[B, S, 64] v"
    )
    given = {"cos": np.cos(ANGLES[:, :tables]), "sin": np.sin(ANGLES[:, :tables])} if tables else {}
    names = f"""q, {'"", ""' if packed else "k, v"}, past_k, past_v, last, total, {"cos, sin" if tables else '"", ""'}"""
    return parse(
        f"""({operands}, int64[B, T] attention_mask, float[B, 2, P, 32] past_k, float[B, 2, P, 32] past_v{inputs})
        => (y, float[B, 2, L, 32] present_k, float[B, 2, L, 32] present_v) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        sums = ReduceSum<keepdims = 0>(attention_mask, axis) less = Sub(sums, one) last = Cast<to = 6>(less)
        shape = Shape(attention_mask) length = Gather(shape, one) total = Cast<to = 6>(length)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{how}>({names}{last}) }}""",
        21,
        MICROSOFT,
        **given,
    )


def step(model, batch, new, past, total=None):
    feed = make_feed(model, (batch, new, total or past + new, past))
    feed["attention_mask"][:] = 1
    if "positions" in feed:
        feed["positions"] = np.tile(np.arange(past, past + new) + 3, (batch, 1))
    return feed


@pytest.mark.parametrize(
    "model",
    [
        group_query(),
        group_query(", do_rotary = 1, scale = 0.1", packed=True, tables=16),
        group_query(", do_rotary = 1, rotary_interleaved = 1", tables=8),
        group_query(
            ", do_rotary = 1", tables=8, last=", positions", inputs=", int64[B, S] positions"
        ),
        group_query(", local_window_size = 3, softcap = 2.0"),
        group_query(", smooth_softmax = 1", last=', "", bias', inputs=", float[1, 4, S, T] bias"),
        group_query(last=', "", "", sinks', inputs=", float[4] sinks"),
    ],
    ids=range(7),
)
def test_group_query_attention_reads_a_prompt_continues_it_and_decodes(model):
    program = graphopt.compile(model, backend="triton", fallback=False, check=False)
    for sizes in ((2, 70, 0), (1, 5, 9), (3, 1, 150)):
        feed = step(model, *sizes)
        assert_same(list(program.run(feed).values()), run(model, feed))


def test_each_sequence_has_its_own_length_and_never_reads_beyond_it():
    model = group_query(", do_rotary = 1", tables=16)
    feed = step(model, 2, 1, 40, total=30)  # The cache has room to spare.
    feed["attention_mask"][0, 7:] = 0
    for name in ("past_k", "past_v"):
        feed[name][0, :, 6:] = feed[name][1, :, 29:] = np.nan
    got, want = graphopt.compile(model, backend="triton", check=False).run(feed), run(model, feed)
    assert_same(got["y"], want[0])
    assert_same(got["present_k"][0, :, :7], want[1][0, :, :7])


def test_a_sliding_cache_evicts_as_onnx_runtimes_does():
    model = group_query(", local_window_size = 4, sliding_window_cache = 1")
    program = graphopt.compile(model, backend="triton", fallback=False, check=False)
    for new, total, rows in ((3, 3, 3), (9, 9, 6), (1, 7, 4), (1, 8, 5), (4, 13, 4)):
        feed = step(model, 1, new, 6, total)
        got, want = list(program.run(feed).values()), run(model, feed)
        assert_same([got[0], got[1][:, :, :rows]], [want[0], want[1][:, :, :rows]])


def test_a_position_beyond_the_tables_is_reported():
    model = group_query(", do_rotary = 1", tables=16)
    with pytest.raises(graphopt.BoundsError, match=r"position 200 .* size of 200"):
        graphopt.compile(model, backend="triton", check=False).run(step(model, 1, 1, 200))


def reasons(model):
    return " ".join(reason for _, reason in plan_of(model).fallback_reasons)


@pytest.mark.parametrize("name", ["causal = 0", "qk_output = 1", "from_the_future = 1"])
def test_an_attribute_that_is_not_handled_is_refused_by_name(name):
    assert f"'{name.split()[0]}' is not handled" in reasons(group_query(f", {name}"))


@pytest.mark.parametrize(
    ("shape", "how", "places"),
    [
        ("B, S, 64", "", "B, S"),
        ("B, 2, S, 32", "<interleaved = 1>", "B, S"),
        ("B, S, 96", "<num_heads = 2, rotary_embedding_dim = 32>", "1"),
    ],
)
def test_rotary_embedding(shape, how, places):
    text = f"""(float[{shape}] x, int64[{places}] p) => (y) {{
        at = Abs(p) y = com.microsoft.RotaryEmbedding{how}(x, at, cos, sin) }}"""
    assert_kernels_agree(parse(text, 21, MICROSOFT, cos=np.cos(ANGLES), sin=np.sin(ANGLES)), (2, 5))


@pytest.mark.parametrize(
    ("how", "inputs", "operands"),
    [
        (", scale = 0.2", "", ""),
        ("", ", float[96] bias, int32[B, T] keys", ", bias, keys"),
        ("", ", float[1, 2, S, T] added", ', "", "", added'),
    ],
)
def test_multi_head_attention(how, inputs, operands):
    text = f"""(float[B, S, 32] q, float[B, T, 32] k, float[B, T, 32] v{inputs}) => (y) {{
        y = com.microsoft.MultiHeadAttention<num_heads = 2{how}>(q, k, v{operands}) }}"""
    model = parse(text, 17, MICROSOFT)
    assert kinds(model).endswith("attention")
    assert_kernels_agree(model, (2, 5, 19))


def test_causal_multi_head_attention_with_a_cache():
    text = """(float[B, S, 32] q, float[B, S, 32] k, float[B, S, 32] v, float[B, 2, P, 16] a, float[B, 2, P, 16] b) => (y, c, d) {
        y, c, d = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v, "", "", "", a, b) }"""
    assert_kernels_agree(parse(text, 17, MICROSOFT), (2, 5, 3), (1, 1, 9))


@pytest.mark.parametrize(
    "node",
    [
        'y, "", "", z = com.microsoft.SkipLayerNormalization(x, skip, a, b, c)',
        'y, "", "", z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, skip, a, b)',
        "z = Add(x, skip) y = SimplifiedLayerNormalization(z, a)",
    ],
)
def test_a_norm_with_its_sum_is_one_kernel(node):
    text = f"(float[B, S, 24] x, float[B, S, 24] skip) => (y, z) {{ {node} }}"
    model = parse(text, 17, MICROSOFT, a=(24,), b=(24,), c=(24,))
    assert kinds(model) == "reduction"
    assert_kernels_agree(model, (2, 5))


def test_a_norm_whose_statistics_are_read_is_refused():
    text = "(float[2, 3, 4] x) => (y, m) { y, m = com.microsoft.SkipLayerNormalization(x, x, a) }"
    assert reasons(parse(text, 17, MICROSOFT, a=(4,))) == "its statistics are outputs"


@pytest.mark.parametrize(("opset", "wanted"), [(24, "RMSNormalization"), (18, "Pow")])
def test_a_conversion_respells_the_norm_that_no_opset_has(opset, wanted):
    model = parse("(float[B, 8] x) => (y) { y = SimplifiedLayerNormalization(x, a) }", 17, a=(8,))
    converted, feed = graphopt.optimize(model, opset=opset), make_feed(model, [3])
    assert "Simplified" not in operators(converted)
    assert operators(converted).startswith((wanted, "Mul"))
    assert_same(run(converted, feed), run(model, feed))


SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1, activation_alpha = 1.7, activation_beta = 1.0, swiglu_limit = 2.0'


@pytest.mark.parametrize(
    "how",
    [
        f"k = 2, normalize_routing_weights = 1, {SWIGLU}",
        f"k = 3, {SWIGLU}",
        'k = 1, activation_type = "gelu"',
        'k = 2, activation_type = "silu", normalize_routing_weights = 1',
    ],
)
def test_a_mixture_of_experts(how):
    rows = 48 if "swiglu" in how else 24
    text = f"(float[N, 32] x, float[N, 5] scores) => (y) {{ y = com.microsoft.MoE<{how}>(x, scores, a, b, c, d) }}"
    model = parse(text, 21, MICROSOFT, a=(5, rows, 32), b=(5, rows), c=(5, 32, 24), d=(5, 32))
    assert kinds(model).count("gemm") == 2
    assert_kernels_agree(model, (7,), (1,), (180,))


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "normal"), [(4, 32, 0, 1), (4, 32, 1, 0), (4, 0, 0, 0), (8, 0, 0, 1)]
)
def test_a_quantized_mixture_of_experts(bits, block, zeros, normal):
    numbers, weights = np.random.default_rng(0), {}
    for name, rows in (("a", 128), ("c", 64)):
        weights[name] = numbers.integers(0, 256, (4, rows, 8 * bits), np.uint8)
        scales = numbers.uniform(0.2, 0.4, (4, rows, *[2] * bool(block))) / 2**bits
        weights[f"{name}_scale"] = scales.astype(np.float32)
        weights |= (
            {f"{name}_zero": numbers.integers(0, 256, (4, rows, 1), np.uint8)} if zeros else {}
        )
    how = f"k = 2, normalize_routing_weights = {normal}, expert_weight_bits = {bits}, {SWIGLU}"
    operands = 'a, a_scale, "", c, c_scale' + ', "", "", "", "", a_zero, c_zero' * zeros
    node = (
        f"com.microsoft.QMoE<{how}{f', block_size = {block}' * bool(block)}>(x, scores, {operands})"
    )
    model = parse(
        f"(float[N, 64] x, float[N, 4] scores) => (y) {{ y = {node} }}", 21, MICROSOFT, **weights
    )
    assert_kernels_agree(model, (7,))


def test_torchs_experts_share_their_routing_and_read_only_the_chosen_weights():
    first, second = np.random.default_rng(0).standard_normal((2, 6, 16, 16), np.float32)
    first[2] = second[2] = np.nan
    model = parse(
        """(float[N, 16, 1] x, int64[N, 1] chosen) => (y) { a = GatherND(first, chosen) h = MatMul(a, x)
        r = Relu(h) b = GatherND(second, chosen) y = MatMul(b, r) }""",
        first=first,
        second=second,
    )
    assert kinds(model).count("scan") == 2
    feed = make_feed(model, [50]) | {"chosen": np.resize(np.int64([0, 5, -1, 0, 3]), (50, 1))}
    assert_same(
        [graphopt.compile(model, backend="triton", check=False).run(feed)["y"]], run(model, feed)
    )
