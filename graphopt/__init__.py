"""An ONNX graph optimizer, and a compiler to Triton kernels for AMD ROCm GPUs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graphopt.errors import BoundsError, GraphoptError, MismatchError, UnsupportedError
from graphopt.version import __version__

if TYPE_CHECKING:
    from graphopt.api import (
        CheckResult,
        OptimizePass,
        Program,
        check,
        compile,
        load,
        optimize,
        save,
    )

__all__ = [
    "BoundsError",
    "CheckResult",
    "GraphoptError",
    "MismatchError",
    "OptimizePass",
    "Program",
    "UnsupportedError",
    "__version__",
    "check",
    "compile",
    "load",
    "optimize",
    "save",
]


def __getattr__(name: str) -> Any:
    """Imports onnx only when it is needed, so that `graphopt --help` is instant."""
    if name in ("backend", "compat", "ops", "rewrite", "testing"):
        return importlib.import_module(f"graphopt.{name}")
    if name in __all__:
        return getattr(importlib.import_module("graphopt.api"), name)
    raise AttributeError(f"module 'graphopt' has no attribute {name!r}")
