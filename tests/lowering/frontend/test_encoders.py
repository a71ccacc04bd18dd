"""The operators that ONNX Runtime's optimizer writes into encoders, against its own kernels."""

import numpy as np
import pytest

import graphopt
from tests.lowering.support import assert_kernels_agree, programs_of
from tests.support import assert_same, make_feed, parse, run

MICROSOFT = ', "com.microsoft": 1'


def agree(model, **given):
    feed = make_feed(model, (2, 5, 3)) | {name: np.int32(x) for name, x in given.items()}
    for program in programs_of(model):
        assert_same(list(program.run(feed).values()), run(model, feed))


def attention(inputs, how, operands, outputs="y", columns=48):
    node = f"{outputs} = com.microsoft.Attention<num_heads = 2{how}>(x, w, b, {operands})"
    text = f"(float[B, S, 4] x, {inputs}) => ({outputs}) {{ {node} }}"
    return parse(text, 14, MICROSOFT, w=(4, columns), b=(columns,))


def test_attention_with_lengths_a_bias_and_wider_values():
    inputs, how = (
        "int32[B] mask, float[1, 2, S, S] bias",
        ", qkv_hidden_sizes = [16, 16, 32], scale = 0.1",
    )
    agree(attention(inputs, how, 'mask, "", bias', columns=64), mask=[5, 2])


def test_attention_with_a_past_and_padding():
    inputs = "float[2, B, 2, P, 8] past, int32[B, T] mask"
    model = attention(inputs, ", unidirectional = 1", "mask, past", "y, present")
    agree(model, mask=[[1] * 8, [0, 0, 1, 1, 1, 1, 1, 1]])


def test_attention_with_a_rotary_embedding_is_refused_by_name():
    model = attention("int32[B] mask", ", do_rotary = 1", "mask")
    with pytest.raises(graphopt.UnsupportedError, match="do_rotary"):
        graphopt.compile(model, backend="triton", fallback=False)


@pytest.mark.parametrize(
    "operands",
    ["ids, kinds, words, places, segments, gain, shift, mask", 'ids, "", words, places, "", gain, shift, "", at'],
)  # fmt: skip
def test_embed_layer_normalization(operands):
    model = parse(
        f"""(int32[B, S] ids, int32[B, S] kinds, int32[B, S] mask, int32[1, S] at) => (y, lengths, total) {{
        y, lengths, total = com.microsoft.EmbedLayerNormalization<epsilon = 0.01>({operands}) }}""",
        12,
        MICROSOFT,
        words=(9, 8),
        places=(6, 8),
        segments=(2, 8),
        gain=(8,),
        shift=(8,),
    )
    flags = [[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]]
    agree(
        model, ids=[[1, 8, 2, 0, 0], [3, 3, 4, 5, 7]], kinds=flags, mask=flags, at=[[5, 4, 0, 1, 1]]
    )


@pytest.mark.parametrize(
    "node",
    [
        "Gelu(x)",
        "BiasGelu(x, bias)",
        "FastGelu(x, bias)",
        "QuickGelu(x)",
        "FusedMatMul<alpha = 0.5, transB = 1>(x, x)",
        "FusedMatMul<transBatchA = 1, transBatchB = 1, transA = 1>(x, x)",
    ],
)
def test_a_fused_operator(node):
    model = parse(
        f"(float[A, B, 6] x) => (y) {{ y = com.microsoft.{node} }}", 13, MICROSOFT, bias=(6,)
    )
    assert_kernels_agree(model, (2, 3))
