"""Keeps `onnx_ir` from importing SymPy, in the command line's own process and nowhere else.

graphopt has symbolic sizes of its own, and SymPy would be a quarter of the start-up's cost.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


class _DeferredSympy(ModuleType):
    """Stands in for SymPy while `onnx_ir` loads, and forwards to the real one if it is used."""

    loading = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.loading:  # `onnx_ir` only puts these functions in a table.
            return lambda *arguments: getattr(self, name)(*arguments)
        return getattr(importlib.import_module("sympy"), name)


def import_onnx_ir_without_sympy() -> None:
    if "sympy" in sys.modules:
        return
    sys.modules["sympy"] = stand_in = _DeferredSympy("sympy")
    try:
        importlib.import_module("onnx_ir")
    except Exception:  # A later onnx_ir may need more of SymPy; it then loads the usual way.
        for name in [name for name in sys.modules if name.partition(".")[0] == "onnx_ir"]:
            del sys.modules[name]
    finally:
        stand_in.loading = False
        del sys.modules["sympy"]
