"""Operators on quantized values or packed weights, ONNX's and ONNX Runtime's."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.forms import normalize_axis
from graphopt.ir.analysis.ops import network
from graphopt.ir.analysis.ops.movement import joined
from graphopt.ir.analysis.ops.runtime import in_layout
from graphopt.ir.analysis.registry import Result, broadcast_shapes, contrib, infers
from graphopt.ir.dtypes import FLOAT, INT32
from graphopt.ir.nodes import attr, optional
from graphopt.ir.symbolic.dims import Shape, floordiv

infers(*contrib("QLinearLeakyRelu QLinearSigmoid QLinearSoftmax"))(network.like_input)


@infers(*contrib("QuantizeLinear"))
def quantize(facts: Facts, node: ir.Node) -> Result:
    zero = optional(node, 2)
    return Result(facts.dtype(zero) if zero else ir.DataType.UINT8, facts.shape(node.inputs[0]))


@infers(*contrib("DequantizeLinear"))
def dequantize(facts: Facts, node: ir.Node) -> Result:
    return Result(facts.dtype(node.inputs[1]), facts.shape(node.inputs[0]))


@infers(*contrib("QLinearAdd QLinearMul"))
def arithmetic(facts: Facts, node: ir.Node) -> Result:
    a, b = facts[node.inputs[0]], facts[node.inputs[3]]
    return Result(a.dtype or b.dtype, broadcast_shapes(facts, a.shape, b.shape))


@infers(*contrib("QLinearWhere"))
def where(facts: Facts, node: ir.Node) -> Result:
    condition, x, y = (facts[node.inputs[place]] for place in (0, 1, 4))
    return Result(x.dtype or y.dtype, broadcast_shapes(facts, condition.shape, x.shape, y.shape))


@infers(*contrib("QLinearConcat"))
def concat(facts: Facts, node: ir.Node) -> Result:
    """The result's scale and zero point come first, and then each part with its own two."""
    return joined(facts, node, [facts[value] for value in node.inputs[2::3]])


@infers("QLinearConv", *contrib("QLinearConv"))
def conv(facts: Facts, node: ir.Node) -> Result:
    infer = partial(network.conv_shape, facts, node, w=facts.shape(node.inputs[3]))
    shape = in_layout(facts.shape(node.inputs[0]), infer, channels_last=_channels_last(node))
    return Result(facts.dtype(node.inputs[7]), shape)


@infers(*contrib("QLinearAveragePool QLinearGlobalAveragePool"))
def pool(facts: Facts, node: ir.Node) -> Result:
    x, is_global = facts[node.inputs[0]], "Global" in node.op_type
    infer = network.global_pool_shape if is_global else partial(network.pool_shape, node)
    return Result(x.dtype, in_layout(x.shape, infer, channels_last=_channels_last(node)))


def _channels_last(node: ir.Node) -> bool:
    return bool(attr(node, "channels_last", 0))


@infers("QLinearMatMul")
def matmul(facts: Facts, node: ir.Node) -> Result:
    return Result(facts.dtype(node.inputs[7]), _product_shape(facts, node, 3))


@infers(*contrib("DynamicQuantizeMatMul MatMulIntegerToFloat"))
def matmul_to_float(facts: Facts, node: ir.Node) -> Result:
    return Result(facts.dtype(node.inputs[2]), _product_shape(facts, node, 1))


@infers(*contrib("MatMulInteger16"))
def matmul_of_words(facts: Facts, node: ir.Node) -> Result:
    is_signed = ir.DataType.INT16 in map(facts.dtype, node.inputs)
    return Result(INT32 if is_signed else None, _product_shape(facts, node, 1))


def _product_shape(facts: Facts, node: ir.Node, second: int) -> Shape | None:
    a, b = facts.shape(node.inputs[0]), facts.shape(node.inputs[second])
    return None if a is None or b is None else network.matmul_shape(facts, a, b)


@infers(*contrib("QGemm"))
def gemm(facts: Facts, node: ir.Node) -> Result:
    """Without a zero point for it, the result is not quantized."""
    a, b, zero = facts.shape(node.inputs[0]), facts.shape(node.inputs[3]), optional(node, 8)
    return Result(facts.dtype(zero) if zero else FLOAT, network.gemm_shape(facts, node, a, b))


@infers(*contrib("MatMulBnb4 MatMulNBits MatMulNBitsQLoRA MatMulPacked"))
def packed_matmul(facts: Facts, node: ir.Node) -> Result:
    a, depth, columns = facts[node.inputs[0]], attr(node, "K"), attr(node, "N")
    if not attr(node, "transB", 1):
        depth, columns = columns, depth
    if a.shape and isinstance(depth, int):
        facts.expect_equal(a.shape[-1], depth)
    return Result(a.dtype, (*a.shape[:-1], columns) if a.shape else None)


@infers(*contrib("GatherBlockQuantized"))
def packed_gather(facts: Facts, node: ir.Node) -> Result:
    table, picks, scales = (facts[optional(node, index)] for index in range(3))
    bits = attr(node, "bits", 4) if table.dtype == ir.DataType.UINT8 else 8
    if not table.shape or picks.shape is None or table.dtype is None or bits not in (2, 4, 8):
        return Result(scales.dtype)
    shape = (*table.shape[:-1], table.shape[-1] * (8 // bits))
    axis = normalize_axis(attr(node, "gather_axis", 0), len(shape))
    return Result(scales.dtype, (*shape[:axis], *picks.shape, *shape[axis + 1 :]))


@infers(*contrib("QAttention"))
def attention(facts: Facts, node: ir.Node) -> list[Result]:
    x, weights = facts.shape(node.inputs[0]), facts.shape(node.inputs[1])
    dtype, heads, past = facts.dtype(node.inputs[2]), attr(node, "num_heads"), optional(node, 8)
    if x is None or weights is None:
        return [Result(dtype)] * 2
    (batch, length, _), width = x, floordiv(weights[1], 3)
    before = facts.shape(past) if past else (0,) * 5
    grows = before and not attr(node, "past_present_share_buffer", 0)
    present = 2, batch, heads, before[3] + length if before and grows else None
    return [
        Result(dtype, (batch, length, width)),
        Result(dtype, (*present, floordiv(width, heads))),
    ]


@infers(*contrib("QEmbedLayerNormalization"))
def embed_layer_norm(facts: Facts, node: ir.Node) -> list[Result]:
    ids, words = facts.shape(node.inputs[0]), facts.shape(node.inputs[2])
    return [Result(FLOAT, ids and words and (*ids, words[-1])), Result(INT32, ids and ids[:1])]


@infers(*contrib("AttnLSTM DynamicQuantizeLSTM"))
def lstm(facts: Facts, node: ir.Node) -> list[Result]:
    x, width = facts[node.inputs[0]], attr(node, "hidden_size")
    length, batch, _ = x.shape or (None,) * 3
    state = 2 if attr(node, "direction") == "bidirectional" else 1, batch, width
    return [Result(x.dtype, (length, *state)), *[Result(x.dtype, state)] * 2]
