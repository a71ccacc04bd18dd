"""Turns a nest into a Task: its kernel for each range of sizes, and the general one."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.dims import Shape, at_most, select
from graphopt.ir.polynomial import Dim, low, product
from graphopt.lowering.codegen.kernels import Generated, generate
from graphopt.lowering.float8 import native_product
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.loop_ir import FLOAT8S, Scalar, Tensor, loops_of
from graphopt.lowering.nests import nest_of
from graphopt.lowering.plan import SMALL_LIMIT, Launch, Schedule, Task
from graphopt.lowering.routines import BAG, BOUNDS
from graphopt.lowering.splitting import Stage, split_dot, split_reduction
from graphopt.lowering.tuning.candidates import Tiles
from graphopt.lowering.tuning.choice import Choice, choose, choose_lean, measure
from graphopt.lowering.tuning.dispatch import convolves, dispatch, gemm_of
from graphopt.lowering.tuning.profile import Profile, profile_of
from graphopt.lowering.tuning.routines import lean_routine, routine_choices
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.tables import Row, Table
from graphopt.rocm.toolchain import Kernel

Fits = Callable[[Kernel, Gpu], bool]
_MOST_ATTEMPTS = 12
_NAME_DIGITS = 10


class Job(NamedTuple):
    nest: Group
    streams: Collection[int]
    """The tensors that no later kernel reads, so that caching them would only evict others."""


class KernelTable:
    """Names each kernel after its code, so repeated layers share one and a bundle can find it."""

    def __init__(self, gpu: Gpu, fits: Fits | None, tuned: Table) -> None:
        """`fits` asks the compiler, whose verdict overrules the estimate of the tiling."""
        self.gpu, self._fits, self.tuned = gpu, fits, tuned
        self._known: dict[str, Kernel] = {}
        self._verdicts: dict[str, bool] = {}

    def get(
        self, pattern: str, code: Generated, tiles: Tiles, *, promises: bool, wide: bool
    ) -> Kernel:
        facts = code.body, code.parameters, tiles.waves, tiles.stages, promises
        name = pattern.format(hashlib.sha256(repr(facts).encode()).hexdigest()[:_NAME_DIGITS])
        if name not in self._known:
            source = f"def {name}({', '.join(code.parameters)}):\n{code.body}"
            self._known[name] = Kernel(
                name, source, code.parameters, tiles.waves, tiles.stages, promises, wide
            )
        return self._known[name]

    def fits(self, kernel: Kernel) -> bool:
        if kernel.name not in self._verdicts:
            self._verdicts[kernel.name] = self._fits is None or self._fits(kernel, self.gpu)
        return self._verdicts[kernel.name]


class TaskMaker:
    def __init__(self, tensors: dict[int, Tensor], kernels: KernelTable) -> None:
        self.tensors, self._kernels, self._gpu = dict(tensors), kernels, kernels.gpu
        self.workspaces: dict[int, Dim] = {}
        """The elements of each, which are none at sizes that take another schedule."""

    def task(self, job: Job) -> Task:
        origins = tuple(dict.fromkeys(tensor.origin for tensor in job.nest.fused))
        return replace(self._task(job), origins=origins, notes=tuple(dict.fromkeys(job.nest.notes)))

    def _task(self, job: Job) -> Task:
        job = job._replace(nest=_with_native_operands(job.nest, self._gpu))
        profile = profile_of(job.nest, self.tensors)
        general, gemm = self._general(job, profile), gemm_of(job.nest, profile)
        if job.nest.kind == BOUNDS:  # It moves too little to need a variant.
            return Task(general, (), 0, (), checks=tuple(x.label for x in job.nest.parts))
        limits = self._limits(job.nest, [general])
        if any(low(size) >= SMALL_LIMIT for size in limits):
            return Task(general, (), measure(profile), ())
        rows = self._kernels.tuned.rows(self._gpu, gemm) if gemm else {}
        schedules = self._schedules(job, profile, rows)
        launches = [launch for schedule in schedules for launch in schedule.launches]
        if not all(launch.has_flat_grid(low) for launch in launches):
            return Task(general, (), measure(profile), ())
        # With static sizes, the measure is the batch.
        size = profile.extents[1] if gemm else measure(profile)
        return Task(general, schedules, size, self._limits(job.nest, launches), gemm)

    def _general(self, job: Job, profile: Profile[Dim]) -> Launch:
        refused: frozenset[Tiles] = frozenset()
        while tiles := (lean_routine if job.nest.parts else choose_lean)(
            profile, self._gpu, refused
        ):
            launch = self._launch(job, Stage(job.nest), tiles, general=True)
            if self._kernels.fits(launch.kernel) or len(refused) >= _MOST_ATTEMPTS:
                break
            refused |= {tiles}
        return launch

    def _schedules(
        self, job: Job, profile: Profile[Dim], rows: Mapping[int, Row]
    ) -> tuple[Schedule, ...]:
        refused: frozenset[Tiles] = frozenset()
        for _ in range(_MOST_ATTEMPTS):
            choices = (routine_choices if job.nest.parts else choose)(profile, self._gpu, refused)
            choices = dispatch(profile, rows, choices, refused) if rows else choices
            if not choices:
                break
            starts = (0, *((choice.limit or 0) + 1 for choice in choices))
            schedules = tuple(
                Schedule(x.limit, tuple(self._launches(job, profile, x, start)), x.row)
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

    def _launches(
        self, job: Job, profile: Profile[Dim], choice: Choice, start: int
    ) -> Iterator[Launch]:
        """For the measures from `start` up to the choice's limit."""

        def workspace(dtype: ir.DataType, shape: Shape) -> Tensor:
            tensor = Tensor(len(self.tensors), dtype, shape, "a workspace")
            room = 0 if choice.limit is None else choice.limit - measure(profile)
            self.tensors[tensor.id] = tensor
            self.workspaces[tensor.id] = select(
                room, select(measure(profile) - start, product(shape), 0), 0
            )
            return tensor

        tiles, split = choice.tiles, split_dot if job.nest.kind == "dot" else split_reduction
        for stage in split(job.nest, tiles, workspace) if tiles.split > 1 else [Stage(job.nest)]:
            if not stage.finishes:
                yield self._launch(job, stage, tiles)
                continue
            nest = nest_of(stage.nest, self.tensors) if job.nest.kind == "dot" else stage.nest
            own = choose_lean(profile_of(nest, self.tensors), self._gpu, frozenset(), choice.size)
            assert own is not None
            yield self._launch(job, stage._replace(nest=nest), own)

    def _launch(self, job: Job, stage: Stage, tiles: Tiles, *, general: bool = False) -> Launch:
        nest, profile = stage.nest, profile_of(stage.nest, self.tensors)
        streams = job.streams if tiles.split == 1 else ()
        wide = general or nest.kind == BAG  # Tables often pass 2 GiB.
        code = generate(nest, profile, tiles, self.tensors, streams, self._gpu, wide=wide)
        suffix = "_general" if general else "_finish" if stage.finishes else ""
        pattern = f"{_stem(job.nest)}_{{}}{suffix}"
        kernel = self._kernels.get(pattern, code, tiles, promises=not general, wide=wide)
        return Launch(kernel, code.programs, code.reads, code.writes, code.sizes, tiles, profile)

    def _limits(self, nest: Group, launches: list[Launch]) -> tuple[Dim, ...]:
        """What must stay small for indices to fit 32 bits."""
        if nest.kind == BAG:
            return ()
        counts: list[Dim] = [product(tensor.shape) for tensor in nest.fused]
        counts += [tensor.reach for tensor in nest.fused]
        for launch in launches:
            counts += [size * sign for size in launch.sizes for sign in (1, -1)]
            for tensor in (self.tensors[n] for n in (*launch.reads, *launch.writes)):
                elements = self.workspaces.get(tensor.id, product(tensor.shape))
                counts.append(elements * (tensor.dtype.bitwidth // 8))
        return tuple(size for size in dict.fromkeys(counts) if not at_most(size, SMALL_LIMIT - 1))


def _stem(nest: Group) -> str:
    return nest.kind if nest.kind != "dot" else "conv" if convolves(nest) else "gemm"


def _with_native_operands(nest: Group, gpu: Gpu) -> Group:
    """The one thing in a kernel's meaning that depends on the GPU: its kind of 8-bit float."""
    dots = (x for x in loops_of(*nest.scalars) if x.kind == "dot" and x.args[0].dtype in FLOAT8S)
    parts: dict[Scalar, Scalar] = {x: y for x in dots if (y := native_product(x, gpu)) != x}
    return replace(nest, stores=tuple(x.replacing(parts) for x in nest.stores)) if parts else nest
