"""TensorFlow's AddN: the sum of any number of tensors of one shape."""

from __future__ import annotations

from functools import reduce

import onnx_ir as ir

from graphopt.composites.common.composite import Call, Composite, Spelling
from graphopt.composites.common.targets import KERNELS, ONNX, ONNX_RUNTIME
from graphopt.ir.building import spelling
from graphopt.ir.building.factory import NodeFactory, Refusal
from graphopt.ir.dtypes import INT64

FEWEST_STACKED = 5
INEXACT_SUM = "ONNX Runtime's ReduceSum rounds 64-bit integers to float64"


def _as_reduced_stack(b: NodeFactory, call: Call) -> list[ir.Value]:
    addends = list(filter(None, call.inputs))
    if len(addends) < FEWEST_STACKED:
        return [reduce(b.Add, addends)]
    if not sums_exactly(b, b.output):
        raise Refusal(INEXACT_SUM)
    shape = b.shape(b.output)
    if shape and 1 in shape:
        return [sum_along(b, b.Concat(*addends, axis=shape.index(1)), shape.index(1), keep=True)]
    if shape:
        joined = b.Concat(*addends, axis=len(shape) - 1)
        if stack := spelling.reshape_to(b, joined, (*shape[:-1], len(addends), shape[-1])):
            return [sum_along(b, stack, len(shape) - 1)]
    stack = b.ConcatFromSequence(b.SequenceConstruct(*addends), axis=0, new_axis=1)
    return [sum_along(b, stack, 0, like=b.output)]


def _as_sum(b: NodeFactory, call: Call) -> list[ir.Value]:
    """ONNX's Sum takes only floats."""
    addends = list(filter(None, call.inputs))
    is_sum = len(addends) > 2 and b.facts.is_float(addends[0])
    return [b.Sum(*addends) if is_sum else reduce(b.Add, addends)]


def sums_exactly(b: NodeFactory, x: ir.Value) -> bool:
    dtype = b.dtype(x)
    return b.facts.is_float(x) or (dtype is not None and dtype.is_integer() and dtype.bitwidth < 64)


def sum_along(
    b: NodeFactory, stack: ir.Value, axis: int, *, keep: bool = False, like: ir.Value | None = None
) -> ir.Value:
    """ONNX Runtime's ReduceSum saturates, so integers are widened, and wrap when cast back."""
    dtype = b.dtype(like or stack)
    if dtype is None or not dtype.is_integer():
        return spelling.with_axes(b, "ReduceSum", stack, [axis], keepdims=int(keep))
    wide = spelling.with_axes(
        b, "ReduceSum", b.Cast(stack, to=int(INT64)), [axis], keepdims=int(keep)
    )
    return b.Cast(wide, to=int(dtype))


VARIADIC_SUM = Spelling(targets=[ONNX_RUNTIME, KERNELS], write=_as_sum)
ADD_N = Composite("AddN", [VARIADIC_SUM, Spelling(targets=[ONNX], write=_as_reduced_stack)])
