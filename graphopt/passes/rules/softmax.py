"""Softmax and LogSoftmax, written out."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.analysis import forms
from graphopt.ir.nodes import made_by, operand
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import Decline, Exactness, Outcome, Phase, rule
from graphopt.passes.patterns.arithmetic import as_product, kept_reduction

_UNSHIFTED = Decline("the maximum is not taken off first, so the written form overflows sooner")


@rule("Div", "Mul", exactness=Exactness.ROUNDING, phase=Phase.FUSE)
def fuse_softmax(b: Builder, *_: ir.Value) -> Outcome:
    """e / sum(e), with e = exp(x - max(x)), is Softmax(x)."""
    product = as_product(b.facts, b.output)
    if len(product.factors) != 1 or len(product.divisors) != 1 or product.coefficient != 1:
        return None
    found = _sum_of_exp(b, product.divisors[0])
    if found is None or found[0].outputs[0] is not product.factors[0]:
        return None
    return _emit(b, "Softmax", operand(found[0], 0), found[1])


@rule("Sub", exactness=Exactness.ROUNDING, phase=Phase.FUSE)
def fuse_log_softmax(b: Builder, shifted: ir.Value, offset: ir.Value) -> Outcome:
    """s - log(sum(exp(s))), with s = x - max(x), is LogSoftmax(x)."""
    log = made_by(offset, "Log")
    found = log and _sum_of_exp(b, operand(log, 0))
    if not found or found[0].inputs[0] is not shifted:
        return None
    return _emit(b, "LogSoftmax", shifted, found[1])


def _sum_of_exp(b: Builder, value: ir.Value) -> tuple[ir.Node, tuple[int, ...]] | None:
    total = kept_reduction(b.facts, value, "ReduceSum")
    exp = total and made_by(total[0], "Exp")
    return (exp, total[1]) if total and exp else None


def _emit(b: Builder, op: str, shifted: ir.Value, axes: tuple[int, ...]) -> Outcome:
    shift = made_by(shifted, "Sub")
    if not shift or kept_reduction(b.facts, operand(shift, 1), "ReduceMax") != (
        shift.inputs[0],
        axes,
    ):
        return _UNSHIFTED
    x = operand(shift, 0)
    result = b.op(op, x, axis=axes[0])
    if forms.softmax_axes(b.facts, b.new_nodes[-1]) != axes:
        return Decline("the operator cannot work on these axes in this opset")
    if b.rank(x) != b.rank(b.output) or b.dtype(x) == ir.DataType.BFLOAT16:
        return Decline("the result has more axes, or a type that runtimes lack the operator for")
    return result
