"""The products to tune: a model's, or those that a table lists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from graphopt.plan.steps import KernelStep, Plan
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.table_files import with_architecture
from graphopt.rocm.tables import Gemm, Row

DYNAMIC_M = tuple(2**power for power in range(4, 13))
"""Padding takes every M up to the last of these to one of them."""


class TuningCase(NamedTuple):
    gpu: Gpu
    gemm: Gemm
    m: int

    @property
    def key(self) -> tuple[str, int, Gemm, int]:
        """This is the key of its row in a table."""
        return self.gpu.arch, self.gpu.compute_units, self.gemm, self.m


def products_of(plan: Plan, sizes: Sequence[int]) -> Iterator[tuple[TuningCase, KernelStep]]:
    """`sizes` are the values of a dynamic M."""
    for step in plan.kernel_steps:
        if step.gemm is not None and step.schedules and step.measure != 0:
            for m in [step.measure] if isinstance(step.measure, int) else sizes or DYNAMIC_M:
                yield TuningCase(plan.gpu, step.gemm, m), step


def listed_problems(rows: Sequence[Row], gpus: Sequence[Gpu]) -> list[TuningCase]:
    """Returns every shape for each of `gpus`, whichever GPU its row is about."""
    return list(dict.fromkeys(TuningCase(gpu, x.gemm_on(gpu), x.m) for gpu in gpus for x in rows))


def listed_times(rows: Iterable[Row]) -> dict[tuple[str, int, Gemm, int], float]:
    """Returns the best measured time for each key, to compare with."""
    timed = [with_architecture(row) for row in rows if row.measured]
    timed.sort(key=lambda row: -(row.microseconds or 0))
    return {row.key: row.microseconds or 0 for row in timed}
