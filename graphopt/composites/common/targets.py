"""The consumers that a model can be written for."""

from __future__ import annotations

from typing import Literal, NamedTuple

import onnx_ir as ir

from graphopt.ir.dtypes import FLOAT, HALVES

TargetName = Literal["onnx", "onnxruntime", "triton"]


class Target(NamedTuple):
    name: str
    generates_kernels: bool = False
    """If it does, a view costs nothing, and each launch that is saved counts."""
    fused_types: tuple[ir.DataType, ...] = (FLOAT, ir.DataType.FLOAT16)
    """Composites hold their constants and statistics in float32, so float64 is never among them."""


ONNX, ONNX_RUNTIME = Target("onnx"), Target("onnxruntime")
KERNELS = Target("triton", True, (FLOAT, *HALVES))
PLAIN_OPERATORS = Target("plain")
"""No spelling is for this target, so it gets each canonical node's expansion."""
TARGETS = {target.name: target for target in (ONNX, ONNX_RUNTIME, KERNELS)}
