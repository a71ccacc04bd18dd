"""Swish(x) = x * sigmoid(alpha * x), which is SiLU for an alpha of 1."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.composites.common.composite import CANONICAL, Call, Composite, Spelling, number_like
from graphopt.ir.analysis.ops.network import like_input
from graphopt.ir.building.factory import NodeFactory


def _written_out(b: NodeFactory, call: Call) -> list[ir.Value]:
    x = call.operand(0)
    return [b.Mul(x, b.Sigmoid(b.Mul(x, number_like(b, call.attr("alpha", 1.0), x))))]


_SPELLINGS = [
    Spelling(since=24, until=24),
    Spelling(since=25, targets=()),  # ONNX Runtime cannot run it in these opsets.
    CANONICAL,
]
SWISH = Composite("Swish", _SPELLINGS, infer=like_input, expand=_written_out)
