"""Rotary position embedding of `(x, cos, sin)`, as ONNX's operator defines it.

It has no spelling for kernels, since they compute the written-out form inside attention. ONNX
Runtime's operator of this name takes `(x, positions, cos, sin)`, and is lowered as it is.
"""

from __future__ import annotations

from graphopt.composites.common.composite import Composite, Spelling
from graphopt.composites.common.targets import ONNX, ONNX_RUNTIME
from graphopt.ir.analysis.ops.network import like_input

ROTARY = Composite(
    "RotaryEmbedding",
    [Spelling(since=23, targets=[ONNX, ONNX_RUNTIME])],
    infer=like_input,
    foreign={"com.microsoft.RotaryEmbedding": like_input},
)
