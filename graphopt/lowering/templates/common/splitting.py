"""Shares long sums among programs. Each stores its part, and a later kernel combines the parts.

Atomics would save that kernel, but the order of their additions, and so the result, would vary.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.dtypes import FLOAT, HALVES
from graphopt.ir.symbolic.dims import Shape, ceildiv, minimum
from graphopt.ir.symbolic.polynomial import Dim
from graphopt.lowering.loop_ir.expressions import (
    Loop,
)
from graphopt.lowering.loop_ir.indexing import Var
from graphopt.lowering.loop_ir.tensors import Group, Tensor
from graphopt.plan.tiles import Tiles

Workspace = Callable[[ir.DataType, Shape], Tensor]


class Stage(NamedTuple):
    nest: Group
    finishes: bool = False
    """This says whether it only combines parts, and so is not split itself."""


def part_of(tiles: Tiles) -> Var:
    """Returns which share of a sum a program has."""
    return Var("part", tiles.split)


def steps_of_part(steps: Dim, tiles: Tiles) -> tuple[Dim, Dim]:
    """Returns where a program begins and stops, in a loop of `steps`."""
    each, part = ceildiv(steps, tiles.split), part_of(tiles).index
    return part * each, minimum((part + 1) * each, steps)


def kept_type(loop: Loop) -> ir.DataType:
    return FLOAT if loop.dtype in HALVES else loop.dtype
