"""Puts the kernels and the host's steps in order, and gives each tensor its buffer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphopt import progress
from graphopt.ir.symbolic.polynomial import symbols_of
from graphopt.lowering.frontend.graph import HostNode, LoweredGraph
from graphopt.lowering.frontend.sharing import Sharing
from graphopt.lowering.loop_ir.access import TYPICAL_SIZE
from graphopt.lowering.loop_ir.tensors import Group, Tensor
from graphopt.lowering.schedule.arena import place_in_arena
from graphopt.lowering.schedule.kernel_table import Fits, KernelTable
from graphopt.lowering.schedule.variants import StepMaker, Trial
from graphopt.plan.steps import Body, Buffer, Control, Fallback, Plan, Step
from graphopt.plan.tiles import Tiles
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.tables import Table


@dataclass(frozen=True)
class Planner:
    """A planner holds the lowering's work that no GPU affects, and makes a plan for any GPU."""

    graph: LoweredGraph
    tensors: dict[int, Tensor]
    """These have their layouts."""
    nests: list[Group]
    shared: Mapping[int, Sharing]
    fallbacks: Mapping[int, Fallback]
    """They are keyed by their round."""
    bodies: Mapping[HostNode, list[Planner]]

    def plan(self, gpu: Gpu, fits: Fits | None = None, tuned: Table | None = None) -> Plan:
        """With `fits`, a kernel that it refuses makes way for the next best tiling."""
        return self._plan(KernelTable(gpu, fits, tuned or Table()))

    def trial(self, nest: Group, gpu: Gpu, tiles: Tiles, size: int = TYPICAL_SIZE) -> Trial:
        """Returns the nest's launches with these tiles, for dynamic sizes of about `size`."""
        return StepMaker(self.tensors, KernelTable(gpu, None, Table())).trial(nest, tiles, size)

    def _plan(self, kernels: KernelTable) -> Plan:
        graph, maker = self.graph, StepMaker(self.tensors, kernels)
        timeline: list[tuple[int, Step]] = []
        for done, (nest, streams) in enumerate(self._with_streams()):
            progress.report(f"making kernels for {kernels.gpu.arch}", done, len(self.nests))
            timeline.append((graph.round_of[nest.stores[0].tensor], maker.step(nest, streams)))
        timeline += self.fallbacks.items()
        timeline += [(node.round, self._control(node, kernels)) for node in graph.host_nodes]
        steps = tuple(step for _, step in sorted(timeline, key=lambda entry: entry[0]))
        buffers = self._buffers(steps, maker)
        arena_size = place_in_arena(buffers, steps)
        guards = tuple({guard.zero: guard for guard in reversed(graph.guards)}.values())[::-1]
        return Plan(kernels.gpu, buffers, steps, graph.outputs, guards, arena_size)

    def _with_streams(self) -> Iterator[tuple[Group, set[int]]]:
        """Yields each nest with those of its tensors that no later one reads."""
        readers = Counter(tensor for nest in self.nests for tensor in nest.reads)
        for nest in self.nests:
            readers.subtract(nest.reads)
            scattered = {n for n in nest.writes if self.tensors[n].scatter is not None}
            yield nest, {n for n in nest.reads | nest.writes if not readers[n]} - scattered

    def _control(self, node: HostNode, kernels: KernelTable) -> Control:
        bodies = (
            Body(planner._plan(kernels), planner.graph.parameters, planner.graph.results)
            for planner in self.bodies[node]
        )
        return replace(node.step, bodies=tuple(bodies))

    def _buffers(self, steps: tuple[Step, ...], maker: StepMaker) -> dict[int, Buffer]:
        graph, visible = self.graph, self.graph.visible
        needed = {*graph.outputs.values(), *(n for s in steps for n in (*s.reads, *s.writes))}
        needed |= {n for n, buffer in graph.given.items() if buffer.storage == "input"}
        buffers = {}
        for tensor in (maker.tensors[number] for number in sorted(needed)):
            shape = tensor.in_memory(tensor.shape)
            if tensor.id in graph.given:
                given = graph.given[tensor.id]
                buffers[tensor.id] = replace(
                    given, shape=given.shape and shape, layout=tensor.layout
                )
                continue
            shape = (maker.workspaces[tensor.id],) if tensor.id in maker.workspaces else shape
            # The arena is laid out before the first step, and reused after the last.
            planned = symbols_of(*shape) <= graph.known_at_entry and tensor.id not in visible
            buffers[tensor.id] = Buffer(
                "arena" if planned else "own", tensor.dtype, shape, layout=tensor.layout
            )
            if sharing := self.shared.get(tensor.id):
                own = buffers[tensor.id]
                own.shares, own.appends = sharing
        return buffers
