"""From a model to a launch plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from graphopt import progress
from graphopt.errors import UnsupportedError, listing
from graphopt.ir.nodes import describe
from graphopt.ir.polynomial import symbols_of
from graphopt.ir.states import find_states
from graphopt.lowering.arena import place_in_arena
from graphopt.lowering.expansion import lower_with_expansion
from graphopt.lowering.fusion import fuse
from graphopt.lowering.graph import HostNode, LoweredGraph
from graphopt.lowering.layout import choose_layouts
from graphopt.lowering.nests import nest_of
from graphopt.lowering.partitions import fallback_step
from graphopt.lowering.plan import Body, Buffer, Control, Fallback, Plan, Step
from graphopt.lowering.sharing import share_memory
from graphopt.lowering.tasks import Fits, Job, KernelTable, TaskMaker
from graphopt.passes.trace import Trace
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.tables import Table


def planner_for(
    model: ir.Model,
    *,
    fallback: bool,
    states: Mapping[str, str] | None = None,
    trace: Trace | None = None,
) -> Planner:
    """Rewrites `model` for the lowering. `states` has the present of each past."""
    graph = lower_with_expansion(model, trace)
    if graph.refusals and not fallback:
        refused = [f"{describe(node)} ({reason})" for node, reason in graph.refusals.items()]
        raise UnsupportedError(f"fallback is off, and there is no kernel for {listing(refused, 5)}")
    return Planner(model, graph, find_states(model) if states is None else states)


class Planner:
    """Does what no GPU affects once, and then makes a plan for each GPU asked of it."""

    def __init__(self, model: ir.Model, graph: LoweredGraph, states: Mapping[str, str]) -> None:
        self.model, self.graph, self._shared = model, graph, share_memory(graph, states)
        self._fallbacks = {
            round_: fallback_step(model, graph.facts, partition)
            for round_, partition in graph.partitions.items()
            if partition.outputs
        }
        self.bodies = {
            node: [Planner(model, body, {}) for body in node.bodies] for node in graph.host_nodes
        }
        steps: list[Fallback | Control] = [*self._fallbacks.values()]
        steps += [node.step for node in graph.host_nodes]
        self._visible = {*graph.outputs.values(), *(n for step in steps for n in step.reads)}
        self._visible.update(graph.verdicts)
        order = sorted(graph.tensors.values(), key=lambda tensor: graph.round_of[tensor.id])
        groups = fuse(order, self._visible, graph.round_of)
        weights = {n for n, buffer in graph.given.items() if buffer.storage == "weight"}
        fixed = self._visible | (graph.given.keys() - weights)
        self.tensors = choose_layouts(groups, graph.tensors, weights, fixed)
        self.nests = [nest_of(group, self.tensors) for group in groups]

    def plan(self, gpu: Gpu, fits: Fits | None = None, tuned: Table | None = None) -> Plan:
        """With `fits`, a kernel that it refuses makes way for the next best tiling."""
        return self._plan(KernelTable(gpu, fits, tuned or Table()))

    def _plan(self, kernels: KernelTable) -> Plan:
        graph, maker = self.graph, TaskMaker(self.tensors, kernels)
        timeline: list[tuple[int, Step]] = []
        for done, job in enumerate(self._jobs()):
            progress.report(f"making kernels for {kernels.gpu.arch}", done, len(self.nests))
            timeline.append((graph.round_of[job.nest.stores[0].tensor], maker.task(job)))
        timeline += self._fallbacks.items()
        timeline += [(node.round, self._control(node, kernels)) for node in graph.host_nodes]
        steps = tuple(step for _, step in sorted(timeline, key=lambda entry: entry[0]))
        buffers = self._buffers(steps, maker)
        arena_size = place_in_arena(buffers, steps)
        guards = tuple({guard.zero: guard for guard in reversed(graph.guards)}.values())[::-1]
        return Plan(kernels.gpu, buffers, steps, graph.outputs, guards, arena_size)

    def _jobs(self) -> Iterator[Job]:
        readers = Counter(tensor for nest in self.nests for tensor in nest.reads)
        for nest in self.nests:
            readers.subtract(nest.reads)
            scattered = {n for n in nest.writes if self.tensors[n].scatter is not None}
            yield Job(nest, {n for n in nest.reads | nest.writes if not readers[n]} - scattered)

    def _control(self, node: HostNode, kernels: KernelTable) -> Control:
        bodies = (
            Body(planner._plan(kernels), planner.graph.parameters, planner.graph.results)
            for planner in self.bodies[node]
        )
        return replace(node.step, bodies=tuple(bodies))

    def _buffers(self, steps: tuple[Step, ...], maker: TaskMaker) -> dict[int, Buffer]:
        graph = self.graph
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
            planned = symbols_of(*shape) <= graph.known_at_entry and tensor.id not in self._visible
            buffers[tensor.id] = Buffer(
                "arena" if planned else "own", tensor.dtype, shape, layout=tensor.layout
            )
            if sharing := self._shared.get(tensor.id):
                own = buffers[tensor.id]
                own.shares, own.appends = sharing
        return buffers
