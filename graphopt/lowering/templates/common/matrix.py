"""What the kernels on matrix instructions share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphopt.lowering.loop_ir.effort import operations
from graphopt.lowering.loop_ir.expressions import Loop, loads_of
from graphopt.lowering.loop_ir.tensors import Group
from graphopt.lowering.templates.common.problem import Problem, condition_count, traffic_of
from graphopt.lowering.templates.common.template import Tensors
from graphopt.rocm.gpus import Gpu

EXACT = 'input_precision="ieee"'


@dataclass(frozen=True, kw_only=True)
class MatrixProblem(Problem):
    loads: tuple[int, ...]
    """One step loads this many tiles for each operand."""
    operations: int
    """One element of an operand takes this many, at most."""

    def staged_words(self, operands: Sequence[int]) -> float:
        """Returns how many registers the operands' tiles, of these sizes, take on their way."""
        # An operand with a prologue is unpacked to a register an element.
        words = 2 if self.operations > 2 else max(self.element_bytes, 2) / 2
        return sum(count * size for count, size in zip(self.loads, operands)) * words

    def has_instruction(self, gpu: Gpu) -> bool:
        return self.element_bytes != 4 or gpu.float32_matrix


def operand_traits(
    nest: Group, tensors: Tensors, loops: Sequence[Loop], count: int
) -> dict[str, Any]:
    """Returns the fields of a MatrixProblem, whose operands are the loops' first `count` args."""
    operands = [[loop.args[side] for loop in loops] for side in range(count)]
    return {
        "traffic": traffic_of(nest, tensors),
        "element_bytes": loops[0].args[0].dtype.bitwidth // 8,
        "loads": tuple(max(len(loads_of(*side)), 1) for side in operands),
        "operations": max(operations(*side) + condition_count(*side) for side in operands),
    }


def multiply_add_words(kept: int, depth: int, lanes: int) -> float:
    """Without matrix instructions, a lane holds its whole rows and columns of both operands."""
    return depth * lanes * max(kept / lanes, 1) ** 0.5
