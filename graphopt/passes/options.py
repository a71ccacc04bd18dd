"""What a run of the optimizer is asked to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Target = Literal["onnx", "onnxruntime", "triton"]
Site = tuple[str, str]
"""One rewrite: the rule's name, and the name of the value at which it fires."""


@dataclass(frozen=True)
class Options:
    target: Target = "onnx"
    fast_math: bool = False
    skip: frozenset[str] = frozenset()
    """Rules that never fire."""
    skip_sites: frozenset[Site] = frozenset()
    fuel: int | None = None
    """Stop after this many rewrites. They come in a fixed order, so halving finds a bad one."""
