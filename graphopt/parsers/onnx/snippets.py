"""Small graphs from text. Only numbers and our own names ever enter that text."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from graphopt.parsers.onnx import read_proto

TYPES = {dtype.numpy().name: dtype for dtype in ir.DataType if dtype}
_HEADER = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1, "graphopt": 1]>'


def port(name: str, dtype: str, *shape: int | str) -> str:
    return f"{TYPES[dtype].name.lower()}[{', '.join(map(str, shape))}] {name}"


def graph(inputs: Iterable[str], outputs: Iterable[str], nodes: Iterable[str]) -> ir.Model:
    ports = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
    return read_proto(onnx.parser.parse_model(f"{_HEADER} g {ports} {{ {' '.join(nodes)} }}"))
