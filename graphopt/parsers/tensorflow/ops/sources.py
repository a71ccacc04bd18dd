"""Where values come from: constants, variables, defaults and random numbers."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import Value

from graphopt.parsers.tensorflow.builder import GraphBuilder, Type
from graphopt.parsers.tensorflow.registry import converts
from graphopt.parsers.tensorflow.scope import Scope
from graphopt.parsers.tensorflow.tensors import (
    Declared,
    TypeCode,
    listed_values,
    read_tensor,
    static_shape_of,
)

_SMALLEST_SPREAD = 1 << 12
"""From this many elements on, a constant of one value is not written out."""


@converts("Const", takes="scope")
def const(scope: Scope, *, value: Any) -> Value:
    b, shape = scope.b, static_shape_of(value.tensor_shape)
    if math.prod(shape) >= _SMALLEST_SPREAD and not (value.in_place or value.tensor_content):
        numbers = listed_values(value)
        if len(numbers) == 1 and numbers.dtype != object:
            return b.filled(numbers[0], TypeCode(value.dtype).onnx, b.constant(shape))
    return b.weight(read_tensor(value, scope.file))


@converts("VarHandleOp", "Variable", "VariableV2", takes="scope")
def variable(scope: Scope, *, shape: Declared = None) -> Value:
    """Nothing may change a variable, so its handle is its value."""
    return scope.b.weight(scope.variable(scope.node))


@converts("PlaceholderWithDefault")
def default(b: GraphBuilder, x: Value, *, shape: Declared = None) -> Value:
    return x


@converts("RandomStandardNormal", "RandomUniform")
def random(
    b: GraphBuilder, shape: Value, *, op: str, dtype: TypeCode, seed: int = 0, seed2: int = 0
) -> Value:
    """The distribution is TensorFlow's; the numbers cannot be."""
    name = "RandomUniform" if op == "RandomUniform" else "RandomNormal"
    return b.cast(b.op(f"{name}Like", b.filled(0, Type.FLOAT, shape)), dtype.onnx)
