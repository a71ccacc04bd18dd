"""ONNX Runtime's GroupQueryAttention, which keeps a KV cache and knows each sequence's length.

Its sequences are padded on the right. Each one's new keys go after its own old ones, so a present
is as long as the whole batch's total, or as its past if that has room already.
"""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.registry import Result
from graphopt.ir.nodes import attr, optional
from graphopt.ir.symbolic.dims import floordiv, maximum
from graphopt.ir.symbolic.polynomial import Dim

GROUP_QUERY = "com.microsoft.GroupQueryAttention"
PAST_KEY, PAST_VALUE, LENGTHS, TOTAL, COSINES = 3, 4, 5, 6, 7


def head_size(facts: Facts, node: ir.Node) -> Dim | None:
    """Without a key, the first input has the queries, the keys and the values side by side."""
    shape, heads = facts.shape(node.inputs[0]), attr(node, "num_heads", 0)
    heads += 0 if optional(node, 1) else 2 * attr(node, "kv_num_heads", 0)
    return floordiv(shape[2], heads) if shape and len(shape) == 3 and heads > 0 else None


def infer_group_query(facts: Facts, node: ir.Node) -> list[Result]:
    x, size = facts[node.inputs[0]], head_size(facts, node)
    pasts = [facts[optional(node, place)] for place in (PAST_KEY, PAST_VALUE)]
    if x.shape is None or size is None or attr(node, "kv_cache_bit_width"):
        return [Result(x.dtype), *(Result(past.dtype) for past in pasts)]
    (total,), presents = facts.dims(optional(node, TOTAL)) or (None,), []
    for past in pasts:
        length = None if optional(node, PAST_KEY) else total
        if past.shape and len(past.shape) == 4:
            facts.expect_equal(past.shape[3], size)
            if attr(node, "sliding_window_cache"):
                length = past.shape[2]
            elif total is not None:
                facts.expect_equal(total, past.shape[2] + x.shape[1])  # Or the past has room.
                length = maximum(total, past.shape[2])
        presents.append(Result(x.dtype, (x.shape[0], attr(node, "kv_num_heads"), length, size)))
    return [Result(x.dtype, (*x.shape[:2], attr(node, "num_heads") * size)), *presents]
