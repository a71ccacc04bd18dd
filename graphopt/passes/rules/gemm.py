"""MatMul, Gemm and Einsum."""

from __future__ import annotations

import math

import onnx_ir as ir

from graphopt.ir.analysis import forms
from graphopt.ir.analysis.facts import all_ints
from graphopt.ir.nodes import attr, made_by, op_of, operand, optional
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.rule import Decline, Exactness, Outcome, rule
from graphopt.passes.patterns.arithmetic import both_orders, constant_last, keeps_shape, sole
from graphopt.passes.patterns.einsum import terms_of
from graphopt.passes.rules.rows import is_planned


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
    if any(is_planned(b, reader) for reader in b.output.consumers()):
        return Decline("its readers are about to take the matrix")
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


@rule("Einsum", exactness=Exactness.ROUNDING)
def einsum_to_matmul(b: Builder, *_: ir.Value) -> Outcome:
    """An Einsum that sums a tensor's last axes against constant weights is a MatMul."""
    found = terms_of(b.facts, b.node)
    if found is None:
        return None
    x, weights, result = found
    if b.facts.tensor(x.value) is not None:
        x, weights = weights, x
    sizes = b.facts.static_shape(weights.value)
    if b.facts.tensor(weights.value) is None or not sizes or not all(sizes):
        return None
    kept = sum(letter not in weights.letters for letter in x.letters)
    summed, made = x.letters[kept:], result[kept:]
    is_dense = result[:kept] == x.letters[:kept] and weights.has_axes(summed + made)
    if not (is_dense and summed and made):
        return Decline("it is not a dense layer on the last axes")
    if not b.facts.is_float(x.value) or not b.may_alter(weights.value):
        return Decline("the weights are not floats, or are shared")
    size_of = dict(zip(weights.letters, sizes))
    depth, widths = math.prod(map(size_of.__getitem__, summed)), [size_of[x] for x in made]
    matrix = b.Reshape(weights.ordered(b, summed + made), b.constant([depth, math.prod(widths)]))
    rows = b.Reshape(x.value, b.constant([0] * kept + [depth]))
    return b.Reshape(b.MatMul(rows, matrix), b.constant([0] * kept + widths))


@rule("Add")
def bias_before_reshape(b: Builder, *_: ir.Value) -> Outcome:
    """Reshape(x @ W) + c = Reshape(x @ W + c), where the Reshape cuts each row into c's shape."""
    found = constant_last(b.facts, b.node)
    cut = found and sole(found[0], "Reshape")
    if not found or not cut or not sole(cut.inputs[0], "MatMul"):
        return None
    whole, pieces = b.shape(cut.inputs[0]), b.shape(found[0])
    sizes = all_ints(b.shape(found[1])) or ()
    if not whole or not pieces or len(sizes) < 2 or math.prod(sizes) != whole[-1]:
        return None
    if pieces != (*whole[:-1], *sizes) or not all(sizes) or not b.may_alter(found[1]):
        return Decline("the bias is shared, or does not lie along each row")
    return b.like(cut, b.Add(cut.inputs[0], b.Reshape(found[1], b.constant([-1]))), cut.inputs[1])


def _are_float_matrices(b: Builder, node: ir.Node) -> bool:
    ranks = [b.rank(value) for value in node.inputs[:2]]
    is_matrix = (op_of(node) == "Gemm" and b.opset < 29) or ranks == [2, 2]
    return is_matrix and b.facts.is_float(node.outputs[0]) and node not in b.facts.invalid
