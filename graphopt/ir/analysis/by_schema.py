"""Asks ONNX's and ONNX Runtime's schemas about the operators that have no function here."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.registry import Result
from graphopt.ir.io.serialize import node_to_proto
from graphopt.ir.io.weights import SMALL_BYTES
from graphopt.ir.nodes import present
from graphopt.ir.ort import runtime_schema
from graphopt.ir.symbolic.polynomial import Dim

# ONNX's inference and the runtimes disagree on the sizes of these, so only the rank is taken.
_RANK_ONLY = frozenset({"DFT", "MaxUnpool", "STFT", "StringNormalizer"})
_BY_SPELLING = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


def infer_by_schema(facts: Facts, node: ir.Node, schema: onnx.defs.OpSchema) -> list[Result]:
    names = {value: f"in{index}" for index, value in enumerate(present(node))}
    symbols: dict[Dim, str] = {}
    types, constants = {}, {}
    for value, name in names.items():
        dtype, shape, _, tensor = facts[value]
        if dtype is None:
            return []
        sizes = None
        if shape is not None:
            sizes = [
                s if isinstance(s, int) else symbols.setdefault(s, f"d{len(symbols)}")
                for s in shape
            ]
        types[name] = onnx.helper.make_tensor_type_proto(dtype, sizes)
        if tensor is not None and dtype != ir.DataType.STRING and tensor.nbytes <= SMALL_BYTES:
            constants[name] = onnx.numpy_helper.from_array(tensor.numpy(), name)
    proto = node_to_proto(node)
    proto.input[:] = [names[value] if value else "" for value in node.inputs]
    proto.output[:] = [f"out{index}" for index in range(len(node.outputs))]
    opsets = [onnx.helper.make_opsetid("", facts.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, constants, None, opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return []
    named = {name: size for size, name in symbols.items()}
    trusted = node.op_type not in _RANK_ONLY
    return [_result(found.get(name), named, trusted) for name in proto.output]


def types_by_runtime_schema(facts: Facts, node: ir.Node) -> list[Result]:
    """An output's type is known if the schema allows only one, or ties it to an input's."""
    is_runtimes = node.domain.startswith("com.microsoft")
    schema = runtime_schema(node.domain, node.op_type) if is_runtimes else None
    if schema is None:
        return []
    types: dict[str, ir.DataType | None] = dict(_BY_SPELLING)
    for constraint in schema.type_constraints:
        if len(constraint.allowed_type_strs) == 1:
            types[constraint.type_param_str] = _BY_SPELLING.get(constraint.allowed_type_strs[0])
    for formal, value in zip(schema.inputs, node.inputs):
        if formal.isHomogeneous and facts.dtype(value):
            types[formal.typeStr] = facts.dtype(value)
    return [Result(types.get(formal.typeStr)) for formal in schema.outputs]


def _result(proto: onnx.TypeProto | None, symbols: dict[str, Dim], trusted: bool) -> Result:
    if proto is None or not proto.tensor_type.elem_type:
        return Result()
    dtype = ir.DataType(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return Result(dtype)
    sizes = [
        size.dim_value if size.HasField("dim_value") else symbols.get(size.dim_param)
        for size in proto.tensor_type.shape.dim
    ]
    return Result(dtype, sizes if trusted else [None] * len(sizes))
