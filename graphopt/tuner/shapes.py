"""The products to tune: a model's, or those that a table lists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from graphopt.lowering.plan import Plan, Task
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.table_files import with_architecture
from graphopt.rocm.tables import Gemm, Row

DYNAMIC_M = tuple(2**power for power in range(4, 13))
"""Padding takes every M up to the last of these to one of them."""


class Problem(NamedTuple):
    gpu: Gpu
    gemm: Gemm
    m: int

    @property
    def key(self) -> tuple[str, int, Gemm, int]:
        """That of its row."""
        return self.gpu.arch, self.gpu.compute_units, self.gemm, self.m


def products_of(plan: Plan, sizes: Sequence[int]) -> Iterator[tuple[Problem, Task]]:
    """`sizes` are the values of a dynamic M."""
    for task in plan.tasks:
        if task.gemm is not None and task.schedules and task.measure != 0:
            for m in [task.measure] if isinstance(task.measure, int) else sizes or DYNAMIC_M:
                yield Problem(plan.gpu, task.gemm, m), task


def listed_problems(rows: Sequence[Row], gpus: Sequence[Gpu]) -> list[Problem]:
    """Every shape for each of `gpus`, whichever GPU its row is about."""
    return list(dict.fromkeys(Problem(gpu, x.gemm_on(gpu), x.m) for gpu in gpus for x in rows))


def listed_times(rows: Iterable[Row]) -> dict[tuple[str, int, Gemm, int], float]:
    """The best measured time for each key, to compare with."""
    timed = [with_architecture(row) for row in rows if row.measured]
    timed.sort(key=lambda row: -(row.microseconds or 0))
    return {row.key: row.microseconds or 0 for row in timed}
