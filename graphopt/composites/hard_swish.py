"""HardSwish(x) = x * clip(x/6 + 1/2, 0, 1)."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.composites.common.composite import CANONICAL, Call, Composite, Spelling
from graphopt.ir.analysis.ops.network import like_input
from graphopt.ir.building.factory import NodeFactory


def _written_out(b: NodeFactory, call: Call) -> list[ir.Value]:
    return [b.Mul(call.operand(0), b.HardSigmoid(call.operand(0), alpha=1 / 6))]


HARD_SWISH = Composite("HardSwish", [Spelling(since=14), CANONICAL], like_input, _written_out)
