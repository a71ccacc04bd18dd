"""What a run of the optimizer is asked to do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.composites.common.targets import TargetName
from graphopt.passes.engine.rule import Rule

UserPass = Callable[[ir.Model], object]
Site = tuple[str, str]
"""One rewrite: the rule's name, and the name of the value at which it fires."""


@dataclass(frozen=True)
class Options:
    target: TargetName = "onnx"
    opset: int | None = None
    fp16: bool = False
    fast_math: bool = False
    rules: tuple[Rule, ...] = ()
    """The user's, tried after ours."""
    passes: tuple[UserPass, ...] = ()
    """The user's, run once the clutter is gone and before any fusion."""
    skip: frozenset[str] = frozenset()
    """Rules that never fire."""
    largest_fold: int | None = None
    """A constant of more bytes is folded only if it is no larger than what it replaces."""
    annotate: bool = True
    """Whether the result declares the inferred shapes of inner values."""
    skip_sites: frozenset[Site] = frozenset()
    fuel: int | None = None
    """Stop after this many rewrites. They come in a fixed order, so halving finds a bad one."""
