"""Rotary position embedding of `(x, cos, sin, positions)`, as ONNX's operator defines it.

It has no spelling for kernels, since they compute the written-out form inside attention. ONNX
Runtime's operator of this name takes `(x, positions, cos, sin)`, and is lowered as it is.
"""

from __future__ import annotations

import onnx_ir as ir

from graphopt.composites.common.composite import Call, Composite, Spelling
from graphopt.composites.common.targets import ONNX, ONNX_RUNTIME
from graphopt.ir.analysis.facts import all_ints
from graphopt.ir.analysis.forms import INT64_MAX
from graphopt.ir.analysis.ops.network import like_input
from graphopt.ir.building import spelling
from graphopt.ir.building.factory import NodeFactory, known


def _written_out(b: NodeFactory, call: Call) -> list[ir.Value]:
    """Each pair (a, b) of a head's first elements turns into (a cos - b sin, b cos + a sin)."""
    x, cos, sin = map(call.operand, range(3))
    heads, shape = call.attr("num_heads", 0), b.shape(x)
    is_packed = len(shape) == 3 if shape else heads > 0
    widths = all_ints(shape[-1:]) if shape else None
    size = widths[0] // (heads if is_packed else 1) if widths else None
    tables = all_ints((b.shape(cos) or (None,))[-1:])
    turned = call.attr("rotary_embedding_dim") or size or 2 * known(tables, "a head's size")[0]
    if (positions := call.optional(3)) is not None:
        cos, sin = (b.Gather(table, positions) for table in (cos, sin))
    cos, sin = (spelling.unsqueeze(b, table, [2 if is_packed else 1]) for table in (cos, sin))
    if is_packed:
        x = b.Reshape(x, b.constant([0, 0, heads, size or -1]))
    half, is_interleaved = turned // 2, call.attr("interleaved", 0)
    cuts = [(0, turned, 2), (1, turned, 2)] if is_interleaved else [(0, half, 1), (half, turned, 1)]
    first, second = (spelling.slice_(b, x, {3: cut}) for cut in cuts)
    parts = [
        b.Sub(b.Mul(first, cos), b.Mul(second, sin)),
        b.Add(b.Mul(second, cos), b.Mul(first, sin)),
    ]
    if is_interleaved:
        pairs = b.Concat(*(spelling.unsqueeze(b, part, [4]) for part in parts), axis=4)
        parts = [b.Reshape(pairs, b.constant([0, 0, 0, turned]))]
    if call.attr("rotary_embedding_dim") and turned != size:
        parts.append(spelling.slice_(b, x, {3: (turned, INT64_MAX, 1)}))
    result = b.Concat(*parts, axis=3)
    return [
        b.Reshape(result, b.constant([0, 0, heads * size if size else -1])) if is_packed else result
    ]


ROTARY = Composite(
    "RotaryEmbedding",
    [Spelling(since=23, targets=[ONNX, ONNX_RUNTIME])],
    like_input,
    _written_out,
    foreign={"com.microsoft.RotaryEmbedding": like_input},
)
