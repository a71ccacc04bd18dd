"""Turns a nest into a Task: its kernel for each range of sizes, and the general one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.dims import Shape, at_most, select
from graphopt.ir.polynomial import Dim, low, product
from graphopt.lowering.codegen.kernels import Generated, generate
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.loop_ir import Tensor
from graphopt.lowering.nests import nest_of
from graphopt.lowering.plan import SMALL_LIMIT, Launch, Schedule, Task
from graphopt.lowering.splitting import Stage, split_dot, split_reduction
from graphopt.lowering.tuning.candidates import Tiles
from graphopt.lowering.tuning.choice import Choice, choose, choose_lean, measure
from graphopt.lowering.tuning.profile import Profile, profile_of
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.toolchain import Kernel

Fits = Callable[[Kernel, Gpu], bool]
_MOST_ATTEMPTS = 12


class Job(NamedTuple):
    nest: Group
    streams: Collection[int]
    """The tensors that no later kernel reads, so that caching them would only evict others."""


class KernelTable:
    """Names kernels. Launches with the same code, as in repeated layers, share one."""

    def __init__(self, gpu: Gpu, fits: Fits | None) -> None:
        """`fits` asks the compiler, whose verdict overrules the estimate of the tiling."""
        self.gpu, self._fits = gpu, fits
        self._known: dict[object, Kernel] = {}
        self._verdicts: dict[str, bool] = {}
        self._counts: Counter[str] = Counter()

    def get(self, pattern: str, code: Generated, tiles: Tiles, *, promises: bool) -> Kernel:
        key = code.body, tuple(code.parameters.values()), tiles.waves, tiles.stages, promises
        if key not in self._known:
            name = pattern.format(self._counts[pattern])
            self._counts[pattern] += 1
            source = f"def {name}({', '.join(code.parameters)}):\n{code.body}"
            self._known[key] = Kernel(
                name, source, code.parameters, tiles.waves, tiles.stages, promises
            )
        return self._known[key]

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
        profile = profile_of(job.nest, self.tensors)
        general = self._general(job, profile)
        limits = self._limits(job.nest, [general])
        if any(low(size) >= SMALL_LIMIT for size in limits):
            return Task(general, (), measure(profile), ())
        schedules = self._schedules(job, profile)
        launches = [launch for schedule in schedules for launch in schedule.launches]
        return Task(general, schedules, measure(profile), self._limits(job.nest, launches))

    def _general(self, job: Job, profile: Profile[Dim]) -> Launch:
        refused: frozenset[Tiles] = frozenset()
        while tiles := choose_lean(profile, self._gpu, refused):
            launch = self._launch(job, Stage(job.nest), tiles, general=True)
            if self._kernels.fits(launch.kernel) or len(refused) >= _MOST_ATTEMPTS:
                break
            refused |= {tiles}
        return launch

    def _schedules(self, job: Job, profile: Profile[Dim]) -> tuple[Schedule, ...]:
        refused: frozenset[Tiles] = frozenset()
        for _ in range(_MOST_ATTEMPTS):
            choices = choose(profile, self._gpu, refused)
            if not choices:
                break
            schedules = tuple(
                Schedule(choice.limit, tuple(self._launches(job, profile, choice)))
                for choice in choices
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

    def _launches(self, job: Job, profile: Profile[Dim], choice: Choice) -> Iterator[Launch]:
        def workspace(dtype: ir.DataType, shape: Shape) -> Tensor:
            tensor = Tensor(len(self.tensors), dtype, shape, "a workspace")
            room = 0 if choice.limit is None else choice.limit - measure(profile)
            self.tensors[tensor.id] = tensor
            self.workspaces[tensor.id] = select(room, product(shape), 0)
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
        code = generate(nest, profile, tiles, self.tensors, streams, wide=general)
        suffix = "_general" if general else "_finish" if stage.finishes else ""
        pattern = f"{_stem(job.nest)}_{{}}{suffix}"
        kernel = self._kernels.get(pattern, code, tiles, promises=not general)
        return Launch(kernel, code.programs, code.reads, code.writes, code.sizes, profile, tiles)

    def _limits(self, nest: Group, launches: list[Launch]) -> tuple[Dim, ...]:
        """What must stay small for indices to fit 32 bits."""
        counts: list[Dim] = [product(tensor.shape) for tensor in nest.fused]
        counts += [tensor.reach for tensor in nest.fused]
        for launch in launches:
            counts += [size * sign for size in launch.sizes for sign in (1, -1)]
            for tensor in (self.tensors[n] for n in (*launch.reads, *launch.writes)):
                elements = self.workspaces.get(tensor.id, product(tensor.shape))
                counts.append(elements * (tensor.dtype.bitwidth // 8))
        return tuple(size for size in dict.fromkeys(counts) if not at_most(size, SMALL_LIMIT - 1))


def _stem(nest: Group) -> str:
    if nest.kind != "dot":
        return nest.kind
    convolves = any(t.is_template and "Conv" in t.origin.partition(" ")[0] for t in nest.fused)
    return "conv" if convolves else "gemm"
