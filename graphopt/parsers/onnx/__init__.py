"""The ONNX reader."""

from graphopt.parsers.onnx.formats import read_file, weight_paths
from graphopt.parsers.onnx.reader import read_proto

__all__ = ["read_file", "read_proto", "weight_paths"]
