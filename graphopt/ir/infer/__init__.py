"""Symbolic inference of types, shapes and small integer values."""

from graphopt.ir.infer import elementwise, extensions, movement, network, resize
from graphopt.ir.infer.analysis import Analysis, analyze

__all__ = ["Analysis", "analyze", "elementwise", "extensions", "movement", "network", "resize"]
