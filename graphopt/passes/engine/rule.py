"""What a rule is."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graphopt.passes.engine.builder import Builder

ANY_OP = "*"


class Exactness(enum.Enum):
    """This says how closely a rewrite keeps float results. Integer results never change."""

    BITWISE = "bitwise"
    """The result has the same bits, NaN payloads aside."""
    ROUNDING = "rounding"
    """Float arithmetic is reordered, so the last digits may differ."""
    FINITE = "finite"
    """The rule assumes that no NaN, infinity or signed zero occurs. It fires only with fast math.
    """


class Phase(enum.IntEnum):
    """A rule fires from its own phase on. Each phase runs until nothing changes."""

    SIMPLIFY = 0
    FUSE = 1
    """These are patterns of many nodes, which only show once the clutter is gone."""
    FINISH = 2
    """These are rewrites that would hide such patterns."""


class Decline(NamedTuple):
    """The pattern is there, but rewriting it would be wrong or no gain."""

    reason: str


Replacement: TypeAlias = "ir.Value | Sequence[ir.Value | None] | Mapping[ir.Value, ir.Value]"
Outcome: TypeAlias = "Replacement | Decline | None"
"""A rule returns new values for the node's outputs, a refusal, or None if its pattern is absent."""


@dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[str, ...]
    exactness: Exactness
    law: str
    apply: Callable[..., Outcome]
    phase: Phase
    when: Callable[[Builder], bool] | None


def rule(
    *ops: str,
    exactness: Exactness = Exactness.BITWISE,
    phase: Phase = Phase.SIMPLIFY,
    when: Callable[[Builder], bool] | None = None,
) -> Callable[[Callable[..., Outcome]], Rule]:
    """Makes a rule of `function(builder, *node_inputs)`, for the nodes of `ops`.

    The function's name names the rule, and the first paragraph of its docstring is the law. `when`
    says, once for each model, whether the rule suits the opset and the target.
    """

    def make(function: Callable[..., Outcome]) -> Rule:
        law = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
        return Rule(function.__name__, tuple(sorted(ops)), exactness, law, function, phase, when)

    return make
