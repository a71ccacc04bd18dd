"""What a rule works with: the facts, the node at hand, and a way to make new nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.ir.infer import Analysis
from graphopt.ir.nodes import (
    COMPOSITE_DOMAIN,
    all_graphs,
    all_nodes,
    attribute_of,
    attrs,
    schema_of,
    use_count,
)
from graphopt.ir.weights import Tensor, dims_of, stored_bytes
from graphopt.passes.editing import Names, detach, is_weight, small_tensor_key
from graphopt.passes.numbering import Numbering
from graphopt.passes.options import Options

FREE_BYTES = 4096
"""How much one rewrite may add to the weights."""

_ONWARDS = 1 << 16
_COMPOSITE_OPSETS = {
    "Attention": range(23, _ONWARDS),
    "CausalConvWithState": range(27, _ONWARDS),
    "Gelu": range(20, _ONWARDS),
    "GroupNormalization": range(21, _ONWARDS),
    "HardSwish": range(14, _ONWARDS),
    "LayerNormalization": range(17, _ONWARDS),
    "RMSNormalization": range(23, _ONWARDS),
    "RotaryEmbedding": range(23, _ONWARDS),
    "Swish": range(24, 25),  # ONNX Runtime cannot run it in a later opset.
}


class Builder(Analysis):
    """`b.Add(x, y)` makes a node. It joins the graph only if the rule returns a replacement."""

    node: ir.Node
    """The node that the rule is asked about."""
    earlier: Numbering

    def __init__(self, model: ir.Model, options: Options, names: Names) -> None:
        super().__init__(model)
        self.model, self.options, self.names = model, options, names
        self.new_nodes: list[ir.Node] = []
        may_round = options.fast_math or options.fp16 or options.target == "triton"
        self.keeps_bits = not may_round and any(
            node.op_type == "DynamicQuantizeLinear" for node in all_nodes(model)
        )
        self._constants: dict[tuple[ir.Graph, Hashable], ir.Value] = {}
        for graph in all_graphs(model.graph):
            for value in filter(is_weight, graph.initializers.values()):
                tensor = value.const_value if use_count(value) else None
                if tensor and (key := small_tensor_key(tensor)):
                    self._constants.setdefault((graph, key), value)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def graph(self) -> ir.Graph:
        assert self.node.graph is not None
        return self.node.graph

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.make(op_type, inputs, attributes)[0]

    def make(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, Any],
        *,
        outputs: int = 1,
        domain: str = "",
    ) -> Sequence[ir.Value]:
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        converted = [attribute_of(name, v) for name, v in attributes.items() if v is not None]
        values = [ir.Value(name=self.names.fresh(op_type.lower())) for _ in range(outputs)]
        self.adopt(ir.Node(domain, op_type, inputs, converted, outputs=values, name=""))
        return values

    def like(self, node: ir.Node, *inputs: ir.Value | None, **changes: Any) -> ir.Value:
        """The same operator as `node` on other inputs. An attribute changed to None is dropped."""
        return self.make(node.op_type, inputs, attrs(node) | changes, domain=node.domain)[0]

    def adopt(self, node: ir.Node) -> None:
        self.new_nodes.append(node)
        self.infer(node)

    def discard(self) -> None:
        for node in self.new_nodes:
            detach(node)
            self.forget(node)
        self.new_nodes = []

    def constant(self, values: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        assert dtype is not None
        with np.errstate(over="ignore"):
            return self.weight(ir.Tensor(np.array(values).astype(dtype.numpy()), dtype))

    def weight(self, tensor: Tensor, stem: str | None = None) -> ir.Value:
        """An initializer of the current graph. Small equal ones are shared."""
        key = small_tensor_key(tensor)
        if key is not None and (known := self._constants.get((self.graph, key))):
            return known
        value = ir.Value(
            name=self.names.fresh(stem or "const"),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(dims_of(tensor)),
            const_value=tensor,
        )
        self.graph.register_initializer(value)
        if key is not None:
            self._constants[self.graph, key] = value
        return value

    def may_alter(self, weight: ir.Value | None) -> bool:
        """Whether `weight` is a constant of which a changed copy would not grow the file."""
        tensor = self.tensor(weight)
        if weight is None or tensor is None:
            return False
        return use_count(weight) == 1 or stored_bytes(tensor) <= FREE_BYTES

    def is_ahead(self, node: ir.Node | None) -> bool:
        """Whether `node` is the current node or follows it in its graph, and so may be replaced."""
        return (
            node is not None
            and node.graph is self.node.graph
            and node not in self.earlier.visited
            and node not in self.invalid
        )

    def has_op(self, op_type: str) -> bool:
        schema = schema_of(op_type, self.opset)
        return schema is not None and not schema.deprecated

    def can_fuse(self, composite: str) -> bool:
        """Whether the target has one operator for `composite`."""
        return self.options.target == "triton" or self.opset in _COMPOSITE_OPSETS[composite]

    def computes_fused(self, x: ir.Value) -> bool:
        """Whether composites take `x`. They hold constants and statistics in float32 at most."""
        types = [ir.DataType.FLOAT, ir.DataType.FLOAT16]
        if self.options.target == "triton":
            if self.graph is not self.model.graph:
                return False  # A body may have to run in ONNX Runtime, which has no composites.
            types.append(ir.DataType.BFLOAT16)
        return self.dtype(x) in types and self.rank(x) is not None

    def fused(self, composite: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """A composite, with the meaning of ONNX's newest operator of that name."""
        standard = self.opset in _COMPOSITE_OPSETS[composite]
        domain = "" if standard else COMPOSITE_DOMAIN
        return self.make(composite, inputs, attributes, domain=domain)[0]
