"""MatMul and Gemm."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.analysis import forms
from graphopt.ir.nodes import attr, made_by, op_of, operand, optional
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import Decline, Exactness, Outcome, rule
from graphopt.passes.patterns.arithmetic import both_orders, keeps_shape, sole


@rule("Add", exactness=Exactness.ROUNDING)
def matmul_add_to_gemm(b: Builder, x: ir.Value, y: ir.Value) -> Outcome:
    """A @ B + C = Gemm(A, B, C), for float matrices and a C that does not enlarge the product."""
    for result, bias in both_orders(x, y):
        node = sole(result, "MatMul", "Gemm")
        if node is None or optional(node, 2) is not None:
            continue
        if not _are_float_matrices(b, node):
            return Decline("the operands are not float matrices")
        if not keeps_shape(b.facts, result, bias):
            return Decline("the addend may enlarge the product")
        if op_of(node) == "MatMul":
            return b.Gemm(*node.inputs, bias)
        return b.like(node, *node.inputs[:2], bias, beta=None)
    return None


@rule("Gemm", "MatMul", exactness=Exactness.ROUNDING)
def transpose_into_gemm(b: Builder, *inputs: ir.Value | None) -> Outcome:
    """A Transpose of a matrix operand is Gemm's transA or transB."""
    operands, flags = list(inputs), {}
    for index, flag in enumerate(("transA", "transB")):
        turn = made_by(inputs[index], "Transpose")
        if (
            turn is not None
            and turn not in b.facts.invalid
            and forms.permutation(b.facts, turn) == (1, 0)
        ):
            operands[index], flags[flag] = turn.inputs[0], 1 - bool(attr(b.node, flag, 0))
    if not flags:
        return None
    if not _are_float_matrices(b, b.node):
        return Decline("the operands are not float matrices")
    if op_of(b.node) == "Gemm":
        return b.like(b.node, *operands, **flags)
    return (
        b.Gemm(*operands, **flags)
        if b.opset >= 11
        else Decline("Gemm needs a bias before opset 11")
    )


@rule("Reshape", exactness=Exactness.ROUNDING)
def unflatten_matmul(b: Builder, flat: ir.Value, _: ir.Value) -> Outcome:
    """Reshape(Gemm(Reshape(x, [-1, k]), W, c)), back to x's leading sizes, is x @ W + c."""
    node = sole(flat, "Gemm", "MatMul")
    flatten = node and made_by(node.inputs[0], "Reshape", "Flatten")
    if not node or not flatten or not _are_float_matrices(b, node):
        return None
    x, weights, bias = operand(flatten, 0), operand(node, 1), optional(node, 2)
    source, rows, shape = b.shape(x), b.shape(node.inputs[0]), b.shape(b.output)
    if not source or not rows or not shape or source[-1] != rows[-1]:
        return None
    if shape != (*source[:-1], b.shape(flat)[-1]):  # type: ignore[index]
        return Decline("the result is not given the input's leading sizes")
    if attr(node, "transA", 0) or {attr(node, "alpha", 1.0), attr(node, "beta", 1.0)} != {1}:
        return Decline("the Gemm scales or transposes its input")
    if bias is not None and b.rank(bias) not in (0, 1):
        return Decline("the bias may vary by row")
    if attr(node, "transB", 0):
        if not b.may_alter(weights):
            return Decline("the weights would need a Transpose")
        weights = b.Transpose(weights, perm=[1, 0])
    result = b.MatMul(x, weights)
    return result if bias is None else b.Add(result, bias)


def _are_float_matrices(b: Builder, node: ir.Node) -> bool:
    ranks = [b.rank(value) for value in node.inputs[:2]]
    is_matrix = (op_of(node) == "Gemm" and b.opset < 29) or ranks == [2, 2]
    return is_matrix and b.facts.is_float(node.outputs[0]) and node not in b.facts.invalid
