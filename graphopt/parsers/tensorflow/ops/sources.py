"""Where values come from: constants, variables, defaults and random numbers."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import Value

from graphopt.parsers.tensorflow.builder import Complex, GraphBuilder, Type
from graphopt.parsers.tensorflow.registry import converts
from graphopt.parsers.tensorflow.scope import Missing, Scope
from graphopt.parsers.tensorflow.state import VARIABLES, resource_name
from graphopt.parsers.tensorflow.tensors import (
    FLOAT,
    INT64,
    Declared,
    TypeCode,
    listed_values,
    read_tensor,
    static_shape_of,
)

_SMALLEST_SPREAD = 1 << 12
"""From this many elements on, a constant of one value is not written out."""


@converts("Const", takes="scope")
def const(scope: Scope, *, value: Any) -> Value | Complex:
    b, shape = scope.b, static_shape_of(value.tensor_shape)
    if TypeCode(value.dtype).is_complex:
        return b.from_pairs(b.weight(read_tensor(value, scope.stored.file)))
    if math.prod(shape) >= _SMALLEST_SPREAD and not (value.in_place or value.tensor_content):
        numbers = listed_values(value)
        if len(numbers) == 1 and numbers.dtype != object:
            return b.filled(numbers[0], TypeCode(value.dtype).onnx, b.constant(shape))
    return b.weight(read_tensor(value, scope.stored.file))


@converts(*VARIABLES, takes="scope")
def variable(
    scope: Scope, *, dtype: TypeCode = FLOAT, shape: Declared = None
) -> Value | Complex | Missing:
    """The handle of a variable that nothing changes is its value."""
    if writer := scope.changed.get(resource_name(scope.node)):
        reason = "it changes a variable that an output depends on; export the model for inference"
        return Missing.at(writer, reason)
    value = scope.b.weight(scope.stored.variable(scope.node))
    return scope.b.from_pairs(value) if dtype.is_complex else value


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


def _fractions(b: GraphBuilder, shape: Value) -> Value:
    return b.RandomUniformLike(b.filled(0, Type.DOUBLE, shape))


@converts("RandomUniformInt")
def random_integers(
    b: GraphBuilder, shape: Value, low: Value, high: Value, *, seed: int = 0, seed2: int = 0
) -> Value:
    least, most = b.cast(low), b.Sub(b.cast(high), 1)
    span = b.Sub(b.cast(high, Type.DOUBLE), b.cast(low, Type.DOUBLE))
    steps = b.cast(b.Mul(_fractions(b, shape), span))
    return b.cast(b.Min(b.Add(steps, least), most), b.type_of(low))


@converts("RandomShuffle")
def shuffle(b: GraphBuilder, x: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    if b.rank(x) == 0:
        return x
    count = b.Shape(x, end=1)
    return b.Gather(x, b.make("TopK", [_fractions(b, count), count], {}, 2)[1])


@converts("Multinomial")
def multinomial(
    b: GraphBuilder,
    logits: Value,
    count: Value,
    *,
    seed: int = 0,
    seed2: int = 0,
    output_dtype: TypeCode = INT64,
) -> Value:
    samples = b.number(count, "the number of samples")
    return b.Multinomial(
        b.cast(logits, Type.FLOAT), sample_size=samples, dtype=int(output_dtype.onnx)
    )
