"""Counts the multiplications and additions of products, convolutions, attention and RNNs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.nodes import attr, op_of, optional, subgraphs, walk
from graphopt.ir.symbolic.dims import Shape
from graphopt.ir.symbolic.polynomial import Atom, Dim, product, symbols_of, total


class Flops(NamedTuple):
    total: Dim
    uncounted: int
    """These are nodes whose sizes the inputs' do not determine, or that may run any number of
    times.
    """


class _Unknown(Exception):
    pass


class _Shapes(NamedTuple):
    facts: Facts
    node: ir.Node

    def of(self, index: int) -> Shape:
        return self._known(optional(self.node, index))

    @property
    def result(self) -> Shape:
        return self._known(self.node.outputs[0])

    def _known(self, value: ir.Value | None) -> Shape:
        if (shape := self.facts.shape(value)) is None:
            raise _Unknown
        return shape


def count_flops(model: ir.Model, facts: Facts) -> Flops:
    free = symbols_of(*(size for x in model.graph.inputs for size in facts.shape(x) or ()))
    counts, uncounted = [], 0
    for node in model.graph:
        bodies = subgraphs(node)
        if function := model.functions.get(node.op_identifier()):
            bodies.append(function.graph)
        uncounted += sum(op_of(inner) in _TERMS for body in bodies for inner in walk(body))
        if op_of(node) in _TERMS:
            terms = _terms(facts, node, free)
            counts.append(terms or 0)
            uncounted += terms is None
    return Flops(2 * total(counts), uncounted)


def _terms(facts: Facts, node: ir.Node, free: frozenset[Atom]) -> Dim | None:
    try:
        terms = _TERMS[op_of(node)](_Shapes(facts, node))
    except (_Unknown, IndexError, ValueError):  # An invalid node may have any ranks.
        return None
    return terms if symbols_of(terms) <= free else None


def _matmul(x: _Shapes) -> Dim:
    return product(x.result) * x.of(0)[0 if attr(x.node, "transA", 0) else -1]


def _conv(x: _Shapes) -> Dim:
    return product(x.result) * product(x.of(3 if x.node.op_type == "QLinearConv" else 1)[1:])


def _attention(x: _Shapes) -> Dim:
    past = 4 if x.node.op_type == "Attention" else 6
    keys = x.of(1)[-2] + (x.of(past)[2] if optional(x.node, past) else 0)
    return (product(x.of(0)) + product(x.result)) * keys


def _einsum(x: _Shapes) -> Dim:
    operands = attr(x.node, "equation").replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, Dim] = {}
    for index, letters in enumerate(operands):
        before, _, after = letters.partition("...")
        spread = range(len(before) + len(after) - len(x.of(index)), 0)
        labels: list[str | int] = [*before, *spread, *after]
        sizes |= {label: size for label, size in zip(labels, x.of(index), strict=True) if size != 1}
    return product(sizes.values()) * (len(operands) - 1)


def _recurrent(x: _Shapes) -> Dim:
    return product(x.of(0)[:2]) * (product(x.of(1)) + product(x.of(2)))


_MATMULS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "com.microsoft.MatMulNBits")
_TERMS: dict[str, Callable[[_Shapes], Dim]] = {
    **dict.fromkeys(_MATMULS, _matmul),
    **dict.fromkeys(("CausalConvWithState", "Conv", "ConvInteger", "QLinearConv"), _conv),
    **dict.fromkeys(("Attention", "com.microsoft.MultiHeadAttention"), _attention),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "ConvTranspose": lambda x: product(x.of(0)) * product(x.of(1)[1:]),
    "Einsum": _einsum,
}
