"""Stand-ins for `onnxruntime.InferenceSession`, `onnxsim.simplify` and `onnxslim.slim`.

`docs/migrating.md` has the differences.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphopt.compat.calls import simplify, slim

if TYPE_CHECKING:
    from graphopt.compat.onnxruntime.session import InferenceSession

__all__ = ["InferenceSession", "simplify", "slim"]


def __getattr__(name: str) -> Any:
    """Imports onnxruntime only when it is needed, which an unchecked optimization never does."""
    if name != "InferenceSession":
        raise AttributeError(f"module 'graphopt.compat' has no attribute {name!r}")
    from graphopt.compat.onnxruntime.session import InferenceSession

    return InferenceSession
