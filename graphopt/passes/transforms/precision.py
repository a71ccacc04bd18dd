"""Converts float32 arithmetic to float16, except where its range would not do.

Inputs and outputs keep their types. A value that may be very large or very small stays in float32,
as does all that is computed from it, until an operator brings it back into range.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.ir.analysis.facts import RESHAPES
from graphopt.ir.building.editing import take_over
from graphopt.ir.io.weights import derive, dims_of
from graphopt.ir.nodes import attr, is_random, made_by, op_of, present, schema_of, subgraphs
from graphopt.ir.op_families import QUANTIZERS, REDUCTIONS
from graphopt.passes.engine.builder import Builder
from graphopt.passes.engine.passes import Context, model_pass
from graphopt.passes.rules import RULES

_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LIMITS = np.finfo(np.float16)
_GROWS = (REDUCTIONS - {"ReduceMax", "ReduceMean", "ReduceMin"}) | {
    *("Cosh", "CumProd", "CumSum", "Exp", "Expm1", "Pow", "Range", "Reciprocal", "Sinh", "Tan"),
}
_BRINGS_BACK = frozenset(
    {"Cos", "Erf", "HardSigmoid", "Log", "LogSoftmax", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
    | {"Attention", "GroupNormalization", "LayerNormalization", "RMSNormalization"}
)
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
# Rounding their input changes more than the last digits of their result, or they make their type.
_ALWAYS_FULL = QUANTIZERS | {
    *("Cast", "Ceil", "Constant", "ConstantOfShape", "EyeLike", "Floor", "GridSample", "Log"),
    *("Mod", "NonMaxSuppression", "OneHot", "RoiAlign", "Round"),
}


_CLEAN_UPS = ("cast_chain", "same_type", "common_subexpression", "fold_constants")


@model_pass(lambda _, options: options.fp16)
def narrow_to_float16(model: ir.Model, context: Context) -> None:
    _Converter(context.builder).convert(model.graph)
    context.forget_facts()
    context.driver().run(RULES[x] for x in _CLEAN_UPS if x not in context.options.skip)


class _Converter:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._wide: set[ir.Value] = set()
        """These are values whose range float16 may not hold."""
        self._halves: dict[ir.Value, ir.Value] = {}
        self._fits: dict[ir.Value, bool] = {}

    def convert(self, graph: ir.Graph) -> None:
        """Each converted node is followed by a Cast back, which goes if nothing needs it."""
        for node in list(graph):
            for body in subgraphs(node):
                self.convert(body)
            slots = self._float_slots(node)
            wide = self._is_wide(node, [node.inputs[index] for index in slots])
            if wide and op_of(node) not in _BRINGS_BACK and not self._normalises(node):
                self._wide.update(node.outputs)
            if slots and not wide and op_of(node) not in _ALWAYS_FULL:
                self._narrow(node, slots)

    def _float_slots(self, node: ir.Node) -> list[int]:
        """Returns the float32 inputs that may be float16, if every float32 output then follows."""
        b = self._b
        schema: Any = schema_of(node.op_type, b.opset)
        if node.domain or not b.facts.is_standard(node) or subgraphs(node) or is_random(node):
            return []
        allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}

        def kinds(values: Any, formals: Any) -> dict[int, str]:
            last = len(formals) - 1
            return {
                i: formals[min(i, last)].type_str
                for i, v in enumerate(values)
                if b.dtype(v) == _FULL
            }

        inputs = {
            i: kind
            for i, kind in kinds(node.inputs, schema.inputs).items()
            if "tensor(float16)" in allowed.get(kind, ())
        }
        follow = set(kinds(node.outputs, schema.outputs).values()) <= set(inputs.values())
        typed = all(b.dtype(v) is not None for v in (*present(node), *node.outputs) if v.name)
        return list(inputs) if follow and typed else []

    def _is_wide(self, node: ir.Node, inputs: list[ir.Value | None]) -> bool:
        op = op_of(node)
        if op == "Cast":
            source = self._b.dtype(node.inputs[0])
            return source is None or source.bitwidth > 16 or node.inputs[0] in self._wide
        if op == "ConstantOfShape":
            return attr(node, "value") is not None and not _fits(attr(node, "value").numpy())
        if op == "DynamicQuantizeLinear":
            return True  # Its scale is multiplied by others as small.
        if op in _GROWS or (op == "Mul" and node.inputs[0] is node.inputs[1]):
            return True
        if not all(self._constant_fits(value) for value in inputs if value):
            return True
        return op not in _PRODUCTS and any(value in self._wide for value in inputs)

    def _normalises(self, node: ir.Node) -> bool:
        """Says whether the node divides by a root, as a written-out norm does, or weighs an
        ordinary value.
        """
        op = op_of(node)
        if op == "Div":
            return made_by(node.inputs[1], "Sqrt", "ReduceL2", "ReduceSum") is not None
        weighs = any(
            made_by(value, "Cast", "Reciprocal", *RESHAPES)
            for value in node.inputs
            if value in self._wide
        )
        ordinary = [
            v for v in node.inputs if v not in self._wide and self._b.facts.tensor(v) is None
        ]
        return op == "Mul" and weighs and bool(ordinary)

    def _constant_fits(self, value: ir.Value) -> bool:
        if value not in self._fits:
            array = self._b.array(value)
            self._fits[value] = array is None or _fits(array)
        return self._fits[value]

    def _narrow(self, node: ir.Node, slots: list[int]) -> None:
        b, graph = self._b, node.graph
        assert graph is not None
        b.node = node
        for index in slots:
            node.replace_input_with(index, self._half_of(node.inputs[index], graph))  # type: ignore[arg-type]
        graph.insert_before(node, b.new_nodes)
        b.new_nodes = []
        for output in [value for value in node.outputs if b.dtype(value) == _FULL]:
            full = b.Cast(output, to=_FULL.value)
            take_over(output, full, name=True)
            b.new_nodes[-1].replace_input_with(0, output)  # It was a reader too.
            output.type = ir.TensorType(_HALF)
            self._halves[full] = output
        graph.insert_after(node, b.new_nodes)
        b.new_nodes = []

    def _half_of(self, value: ir.Value, graph: ir.Graph) -> ir.Value:
        known = self._halves.get(value)
        if known is not None and known.graph in (graph, value.graph):
            return known
        b, tensor = self._b, self._b.facts.tensor(value)
        if tensor is None:
            half = b.Cast(value, to=_HALF.value)
        else:
            half = b.weight(derive(np.asarray, [tensor], _HALF, dims_of(tensor)), value.name)
        self._halves[value] = half
        return half


def _fits(array: np.ndarray) -> bool:
    """Says whether float16 holds the largest finite element, and does not flush it towards zero."""
    largest = max(
        -array.min(initial=0, where=np.isfinite(array)),
        array.max(initial=0, where=np.isfinite(array)),
    )
    return bool(largest == 0 or _LIMITS.smallest_normal <= largest <= _LIMITS.max)
