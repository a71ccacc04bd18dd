"""The rules, one family a file. For each node they are tried in the order of these imports."""

from graphopt.passes.rule import RULES

# isort: off
from graphopt.passes.rules import constants  # noqa: F401
from graphopt.passes.rules import no_ops  # noqa: F401
from graphopt.passes.rules import duplicates  # noqa: F401
from graphopt.passes.rules import sums  # noqa: F401
from graphopt.passes.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    causal,
    clips,
    control_flow,
    gemm,
    linear,
    norms,
    pads,
    recurrent,
    reshapes,
    resize,
    rotary,
    sequences,
    shapes,
    siblings,
    slices,
    softmax,
    transposes,
    zeros,
)

__all__ = ["RULES"]
