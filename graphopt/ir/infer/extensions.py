"""Operators with a state, quantized operators of ONNX Runtime, and the lowering's own."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir import stateful
from graphopt.ir.dims import maximum
from graphopt.ir.facts import Facts
from graphopt.ir.forms import normalize_axis
from graphopt.ir.infer.registry import Result, infers
from graphopt.ir.nodes import attr, optional


@infers(*stateful.CONVOLUTIONS)
def causal_conv(facts: Facts, node: ir.Node) -> list[Result]:
    x, past = facts[node.inputs[0]], facts.shape(optional(node, 3))
    if (form := stateful.convolution_form(facts, node)) is None or x.shape is None:
        return [Result(x.dtype), Result(x.dtype)]
    sizes = x.shape[2 if form.channels_last else 1], form.history
    states = past[0] if past and optional(node, 5) else x.shape[0]
    state = states, *(sizes[::-1] if form.state_channels_last else sizes)
    return [Result(x.dtype, x.shape), Result(x.dtype, past if optional(node, 4) else state)]


@infers(*stateful.RECURRENCES)
def linear_attention(facts: Facts, node: ir.Node) -> list[Result]:
    q, given = facts[node.inputs[0]], optional(node, 3)
    state_type = facts.dtype(given) if given else q.dtype
    if (form := stateful.recurrence_form(facts, node)) is None or q.shape is None:
        return [Result(q.dtype), Result(state_type), Result(state_type)]
    dtype = ir.DataType(attr(node, "dtype", 0)) or q.dtype  # A composite may name its result's.
    state, pooled = (form.value_heads, form.depth, form.width), any(node.inputs[6:])
    return [
        Result(dtype, (*q.shape[:2], form.output_heads * form.width)),
        Result(state_type, facts.shape(given) if pooled else (q.shape[0], *state)),
        Result(state_type, (*q.shape[:2], *state)),
    ]


@infers("com.microsoft.MatMulNBits")
def packed_matmul(facts: Facts, node: ir.Node) -> Result:
    a, columns = facts[node.inputs[0]], attr(node, "N")
    shape = (*a.shape[:-1], columns if isinstance(columns, int) else None) if a.shape else None
    return Result(a.dtype, shape)


@infers("com.microsoft.GatherBlockQuantized")
def packed_gather(facts: Facts, node: ir.Node) -> Result:
    table, picks, scales = (facts[optional(node, index)] for index in range(3))
    bits = attr(node, "bits", 4) if table.dtype == ir.DataType.UINT8 else 8
    if not table.shape or picks.shape is None or table.dtype is None or bits not in (2, 4, 8):
        return Result(scales.dtype)
    shape = (*table.shape[:-1], table.shape[-1] * (8 // bits))
    axis = normalize_axis(attr(node, "gather_axis", 0), len(shape))
    return Result(scales.dtype, (*shape[:axis], *picks.shape, *shape[axis + 1 :]))


@infers("EmbeddingBag")
def embedding_bag(facts: Facts, node: ir.Node) -> Result:
    (count,) = facts.shape(node.inputs[2]) or (0,)
    bags = maximum(count - attr(node, "include_last_offset", 0), 0)
    return Result(ir.DataType(attr(node, "dtype")), (bags, attr(node, "width")))


@infers("EmbeddingBagGradient")
def embedding_bag_gradient(facts: Facts, node: ir.Node) -> Result:
    table = facts[node.inputs[0]]
    return Result(table.dtype, table.shape)
