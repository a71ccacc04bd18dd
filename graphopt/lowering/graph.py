"""Takes a graph into the loop IR, node by node, and sets aside the nodes that cannot go."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from graphopt.errors import GraphoptError
from graphopt.ir.dims import ShapeConflict, Symbol, minimum
from graphopt.ir.facts import INTEGERS
from graphopt.ir.infer import analyze
from graphopt.ir.nodes import describe, op_of, reads, use_count
from graphopt.ir.polynomial import Atom, atom_of, symbols_of
from graphopt.lowering import scalars as s
from graphopt.lowering.context import Context, NoLowering, known
from graphopt.lowering.indexing import Index, flatten, variables
from graphopt.lowering.loop_ir import BOOL, FLOAT, Const, Scalar, Tensor, position
from graphopt.lowering.ops import LOWERINGS
from graphopt.lowering.plan import Buffer, Guard

KERNEL_TYPES = INTEGERS | {BOOL, FLOAT, ir.DataType.FLOAT16}


@dataclass
class Partition:
    """Nodes that fall back together."""

    reasons: dict[ir.Node, str] = field(default_factory=dict)
    inputs: dict[ir.Value, int] = field(default_factory=dict)
    outputs: dict[ir.Value, int] = field(default_factory=dict)


class LoweredGraph:
    """Work alternates in rounds: kernels, then one fallback partition, then kernels again.

    Each node joins the earliest round that its inputs allow, which keeps partitions few.
    """

    def __init__(self, model: ir.Model) -> None:
        self.facts = analyze(model)
        self.tensors: dict[int, Tensor] = {}
        self.given: dict[int, Buffer] = {}
        """The tensors that no kernel computes."""
        self.round_of: dict[int, int] = {}
        self.partitions: dict[int, Partition] = {}
        self.guards: list[Guard] = []
        self._by_value: dict[ir.Value, Tensor] = {}
        self._ready: dict[ir.Value, int] = {}
        self._fallen: dict[ir.Value, int] = {}
        self._bound: set[Atom] = set()
        for value in model.graph.inputs:
            self._bind_sizes(value)
            self._give(value, Buffer("input", *self.facts[value][:2], data=value.const_value))
        for node in model.graph:
            self._add(node)
        self.outputs = {value.name or "": self._tensor(value).id for value in model.graph.outputs}

    def _add(self, node: ir.Node) -> None:
        if node in self.facts.invalid:
            raise GraphoptError(f"{describe(node)}: {self.facts.invalid[node]}")
        if op_of(node) == "Constant" and self.facts.tensor(node.outputs[0]) is not None:
            return
        round_ = max((self._ready.get(value, 0) for value in reads(node)), default=0)
        try:
            self._lower(node, round_)
        except (NoLowering, ShapeConflict) as refusal:
            self._fall_back(node, str(refusal))

    def _lower(self, node: ir.Node, round_: int) -> None:
        is_sizes = len(node.outputs) == 1 and self.facts.dims(node.outputs[0]) is not None
        if not is_sizes and (not self.facts.is_standard(node) or node.op_type not in LOWERINGS):
            raise NoLowering("there is no lowering for this operator")
        for value in (*filter(use_count, node.outputs), *(() if is_sizes else reads(node))):
            self._require_kernel_tensor(value)
        operands = [] if is_sizes else [value and self._tensor(value) for value in node.inputs]
        cx = Context(self.facts, node, len(self.tensors))
        results = _sizes(cx) if is_sizes else LOWERINGS[node.op_type](cx, *operands)
        for tensor in cx.tensors:
            for size in tensor.shape:
                cx.require(minimum(size, 0), f"size {size} must not be negative")
        for tensor in cx.tensors:
            self.tensors[tensor.id], self.round_of[tensor.id] = tensor, round_
        self.guards += cx.guards
        for value, tensor in zip(
            node.outputs, [results] if isinstance(results, Tensor) else results
        ):
            self._by_value[value], self._ready[value] = tensor, round_

    def _require_kernel_tensor(self, value: ir.Value) -> None:
        dtype, shape, data, _ = self.facts[value]
        if known(dtype, "an operand's type") not in KERNEL_TYPES:
            raise NoLowering(f"kernels do not compute in {dtype}")
        sizes = (*known(shape, "a rank"), *(size for size in data or () if size is not None))
        if not symbols_of(*sizes) <= self._bound:
            raise NoLowering("the result's shape depends on data")

    def _fall_back(self, node: ir.Node, reason: str) -> None:
        needs = reads(node)
        round_ = max((self._fallen.get(v, self._ready.get(v, 0)) for v in needs), default=0)
        partition = self.partitions.setdefault(round_, Partition())
        partition.reasons[node] = reason
        for value in needs:
            is_weight = value.is_initializer() and not value.is_graph_input()
            if not is_weight and self._fallen.get(value) != round_:
                partition.inputs[value] = self._tensor(value).id
        for value in node.outputs:
            self._fallen[value], self._ready[value] = round_, round_ + 1
            if value.name and self._bind_sizes(value):
                self._tensor(value)  # The run must see it, to learn its sizes.

    def _bind_sizes(self, value: ir.Value) -> bool:
        atoms = {atom_of(size) for size in self.facts.shape(value) or ()}
        new = {atom for atom in atoms if isinstance(atom, Symbol)} - self._bound
        self._bound |= new
        return bool(new)

    def _tensor(self, value: ir.Value) -> Tensor:
        if value in self._by_value:
            return self._by_value[value]
        dtype, shape, _, data = self.facts[value]
        if value in self._fallen:
            tensor = self._give(value, Buffer("fallback", dtype, shape))
            self.partitions[self._fallen[value]].outputs[value] = tensor.id
            return tensor
        if (
            dtype in KERNEL_TYPES
            and shape is not None
            and (fill := self.facts.fill(value)) is not None
        ):
            return self._define(value, Const(dtype, fill.item()))
        return self._give(value, Buffer("weight", dtype, shape, data=data or value.const_value))

    def _give(self, value: ir.Value, buffer: Buffer) -> Tensor:
        buffer.name = value.name or ""
        tensor = self._define(value, None)
        self.given[tensor.id] = buffer
        return tensor

    def _define(self, value: ir.Value, body: Scalar | None) -> Tensor:
        dtype, shape = (
            self.facts.dtype(value) or ir.DataType.UNDEFINED,
            self.facts.shape(value) or (),
        )
        tensor = Tensor(
            len(self.tensors), dtype, shape, repr(value.name), variables("i", shape), body
        )
        self.tensors[tensor.id] = self._by_value[value] = tensor
        self.round_of[tensor.id] = self._ready.get(value, 0)
        return tensor


def _sizes(cx: Context) -> Tensor:
    """A small integer tensor that follows from sizes alone is chosen among them, never loaded."""
    elements = known(cx.facts.dims(cx.node.outputs[0]), "an element")

    def element(index: Index) -> Scalar:
        place = flatten(index, cx.shape)
        result: Scalar = Const(cx.dtype, 0)
        for number, size in enumerate(elements):
            value = position(size - 1, BOOL) if cx.dtype == BOOL else position(size, cx.dtype)
            result = s.select(position(place - number, BOOL), value, result)
        return result

    return cx.pointwise(element)
