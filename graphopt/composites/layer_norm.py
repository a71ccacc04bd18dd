"""Layer normalization, and RMS normalization, which does not subtract the mean first.

Both take `(x, scale, bias)` and normalize from `axis` on, with their statistics in `stash_type`.
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from graphopt.composites.common.composite import CANONICAL, Call, Composite, Spelling
from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.forms import normalize_axis
from graphopt.ir.analysis.registry import Result
from graphopt.ir.building import spelling
from graphopt.ir.building.factory import NodeFactory, Refusal, known
from graphopt.ir.dtypes import BY_NUMBER, FLOATS
from graphopt.ir.nodes import attr


def _infer(facts: Facts, node: ir.Node) -> list[Result]:
    x, stash = (
        facts[node.inputs[0]],
        BY_NUMBER.get(attr(node, "stash_type", 1)),
    )
    dtype = facts.dtype(node.inputs[1]) if node.op_type == "RMSNormalization" else x.dtype
    kept = None
    if x.shape is not None:
        axis = normalize_axis(attr(node, "axis", -1), len(x.shape))
        kept = x.shape[:axis] + (1,) * (len(x.shape) - axis)
    return [Result(dtype, x.shape), *[Result(stash, kept)] * 2]


def _written_out(b: NodeFactory, call: Call, *, centers: bool) -> list[ir.Value]:
    """Writes the form that runtimes fuse again."""
    x, scale, bias = call.operand(0), call.operand(1), call.optional(2)
    stash, axis = BY_NUMBER.get(call.attr("stash_type", 1)), call.attr("axis", -1)
    if call.outputs > 1:
        raise Refusal("its statistics are outputs")
    if stash is None or stash not in FLOATS:
        raise Refusal("its stash_type is no float type")
    rank, dtype = known(b.rank(x), "the rank"), known(b.dtype(x if centers else scale), "the type")
    axes = range(axis % rank - rank, 0) if b.opset >= 11 else range(axis % rank, rank)
    x = x if b.dtype(x) == stash else b.Cast(x, to=stash.value)
    if centers:
        x = b.Sub(x, spelling.with_axes(b, "ReduceMean", x, axes))
    variance = spelling.with_axes(b, "ReduceMean", b.Pow(x, b.constant(2, stash)), axes)
    normal = b.Div(x, b.Sqrt(b.Add(variance, b.constant(call.attr("epsilon", 1e-5), stash))))
    scaled = b.Mul(normal if dtype == stash else b.Cast(normal, to=dtype.value), scale)
    return [scaled if bias is None else b.Add(scaled, bias)]


LAYER_NORM = Composite(
    "LayerNormalization",
    [Spelling(since=17), CANONICAL],
    _infer,
    partial(_written_out, centers=True),
)
RMS_NORM = Composite(
    "RMSNormalization",
    [Spelling(since=23), CANONICAL],
    _infer,
    partial(_written_out, centers=False),
)
