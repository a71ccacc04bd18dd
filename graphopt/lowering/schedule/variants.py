"""Turns a nest into a step: its kernel for each range of sizes, and the general one."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from graphopt.ir.symbolic.dims import Shape, at_most, select
from graphopt.ir.symbolic.polynomial import Dim, low, product
from graphopt.lowering.loop_ir.tensors import Group, Tensor
from graphopt.lowering.schedule.dispatch import dispatch
from graphopt.lowering.schedule.functions import generate
from graphopt.lowering.schedule.kernel_table import KernelTable
from graphopt.lowering.schedule.workload import Workload
from graphopt.lowering.templates import template_for
from graphopt.lowering.templates.common.problem import Problem
from graphopt.lowering.templates.common.splitting import Stage
from graphopt.lowering.templates.common.template import TableEntry, Template
from graphopt.lowering.templates.common.tiling import Choice
from graphopt.plan.steps import SMALL_LIMIT, KernelStep, Launch, Schedule
from graphopt.plan.tiles import Tiles

_MOST_ATTEMPTS = 12


class _Job(NamedTuple):
    nest: Group
    template: Template[Any]
    problem: Problem
    streams: Collection[int]
    is_wide: bool
    """If so, even its aligned kernels compute their indices in 64 bits."""


class Trial(NamedTuple):
    launches: tuple[Launch, ...]
    general: Launch
    tensors: dict[int, Tensor]
    """These include the workspaces."""


class StepMaker:
    def __init__(self, tensors: dict[int, Tensor], kernels: KernelTable) -> None:
        self.tensors, self._kernels, self._gpu = dict(tensors), kernels, kernels.gpu
        self.workspaces: dict[int, Dim] = {}
        """Each has this many elements, which is none at the sizes that take another schedule."""

    def step(self, nest: Group, streams: Collection[int]) -> KernelStep:
        """No later kernel reads the `streams`, so caching them would only evict other tensors."""
        step = self._variants(self._job(nest, streams))
        origins = tuple(dict.fromkeys(tensor.origin for tensor in nest.fused))
        return replace(step, origins=origins, notes=tuple(dict.fromkeys(nest.notes)))

    def trial(self, nest: Group, tiles: Tiles, size: int) -> Trial:
        job = self._job(nest, ())
        launches = tuple(self._launches(job, Choice(tiles, None, size), 0))
        return Trial(launches, self._general(job), self.tensors)

    def _job(self, nest: Group, streams: Collection[int]) -> _Job:
        nest = template_for(nest).for_gpu(nest, self._gpu)
        template, problem = Workload.of_nest(nest, self.tensors)
        job = _Job(nest, template, problem, streams, template.has_wide_indices)
        # A tensor over 2 GiB is aligned all the same.
        is_large = any(low(self.tensors[n].size) >= SMALL_LIMIT for n in nest.reads | nest.writes)
        is_large |= any(low(product(x.shape)) >= SMALL_LIMIT for x in nest.fused)
        return job._replace(is_wide=True) if is_large else job

    def _variants(self, job: _Job) -> KernelStep:
        general, measure = self._general(job), job.problem.measure
        if job.template.is_check:
            return KernelStep(general, (), 0, (), checks=tuple(x.label for x in job.nest.parts))
        entry = job.template.table_entry(job.nest, job.problem)
        schedules = self._schedules(job, entry)
        launches = [launch for schedule in schedules for launch in schedule.launches]
        if not all(launch.has_flat_grid(low) for launch in launches):
            return KernelStep(general, (), measure, ())
        # A table's rows go by M, though the measure of a static product is its batch.
        measure, gemm = (entry.m, entry.gemm) if entry else (measure, None)
        return KernelStep(general, schedules, measure, self._limits(job, launches), gemm)

    def _general(self, job: _Job) -> Launch:
        refused: frozenset[Tiles] = frozenset()
        while tiles := job.template.lean_tiles(job.problem, self._gpu, refused):
            launch = self._launch(job, Stage(job.nest), tiles, general=True)
            if self._kernels.fits(launch.kernel) or len(refused) >= _MOST_ATTEMPTS:
                break
            refused |= {tiles}
        return launch

    def _schedules(self, job: _Job, entry: TableEntry | None) -> tuple[Schedule, ...]:
        refused: frozenset[Tiles] = frozenset()
        rows = self._kernels.tuned.rows(self._gpu, entry.gemm) if entry else {}
        for _ in range(_MOST_ATTEMPTS):
            choices = job.template.choices(job.problem, self._gpu, refused)
            choices = dispatch(entry, rows, choices, refused) if entry and rows else choices
            if not choices:
                break
            starts = (0, *((choice.limit or 0) + 1 for choice in choices))
            schedules = tuple(
                Schedule(x.limit, tuple(self._launches(job, x, start)), x.row)
                for x, start in zip(choices, starts)
            )
            spilling = {
                choice.tiles
                for choice, schedule in zip(choices, schedules)
                if not all(self._kernels.fits(launch.kernel) for launch in schedule.launches)
            }
            if not spilling:
                return schedules
            refused |= spilling
        return ()

    def _launches(self, job: _Job, choice: Choice, start: int) -> Iterator[Launch]:
        """Yields the launches for the measures from `start` up to the choice's limit."""
        tiles, measure = choice.tiles, job.problem.measure

        def workspace(dtype: ir.DataType, shape: Shape) -> Tensor:
            tensor = Tensor(len(self.tensors), dtype, shape, "a workspace")
            room = 0 if choice.limit is None else choice.limit - measure
            self.tensors[tensor.id] = tensor
            self.workspaces[tensor.id] = select(room, select(measure - start, product(shape), 0), 0)
            return tensor

        is_split = tiles.split > 1
        for stage in (
            job.template.split(job.nest, tiles, workspace) if is_split else [Stage(job.nest)]
        ):
            if not stage.finishes:
                yield self._launch(job, stage, tiles)
                continue
            if (template := template_for(stage.nest)) is not job.template:  # It is not folded yet.
                stage = stage._replace(nest=template.nest(stage.nest, self.tensors))
            problem = template.problem(stage.nest, self.tensors)
            own = template.lean_tiles(problem, self._gpu, frozenset(), choice.size)
            assert own is not None
            yield self._launch(job, stage, own)

    def _launch(self, job: _Job, stage: Stage, tiles: Tiles, *, general: bool = False) -> Launch:
        workload = Workload.of_nest(stage.nest, self.tensors)
        streams = job.streams if tiles.split == 1 else ()
        wide = general or job.is_wide
        code = generate(stage.nest, workload, tiles, self.tensors, streams, self._gpu, wide=wide)
        suffix = "_general" if general else "_finish" if stage.finishes else ""
        pattern = f"{job.template.stem(job.nest)}_{{}}{suffix}"
        kernel = self._kernels.get(pattern, code, tiles, promises=not general, wide=wide)
        return Launch(kernel, code.programs, code.reads, code.writes, code.sizes, tiles, workload)

    def _limits(self, job: _Job, launches: list[Launch]) -> tuple[Dim, ...]:
        """Returns what must stay small for indices to fit 32 bits."""
        if job.is_wide:
            return ()
        counts: list[Dim] = [product(tensor.shape) for tensor in job.nest.fused]
        counts += [tensor.reach for tensor in job.nest.fused]
        for launch in launches:
            counts += [size * sign for size in launch.sizes for sign in (1, -1)]
            for tensor in (self.tensors[n] for n in (*launch.reads, *launch.writes)):
                elements = self.workspaces.get(tensor.id, product(tensor.shape))
                counts.append(elements * (tensor.dtype.bitwidth // 8))
        return tuple(size for size in dict.fromkeys(counts) if not at_most(size, SMALL_LIMIT - 1))
