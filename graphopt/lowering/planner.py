"""From a model to a launch plan."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from graphopt.errors import UnsupportedError, listing
from graphopt.ir.dims import at_most
from graphopt.ir.nodes import describe
from graphopt.ir.polynomial import Dim, low, product, symbols_of
from graphopt.lowering.arena import place_in_arena
from graphopt.lowering.codegen.kernels import Generated, generate
from graphopt.lowering.fusion import Nest, fuse
from graphopt.lowering.graph import LoweredGraph
from graphopt.lowering.partitions import fallback_step
from graphopt.lowering.plan import SMALL_LIMIT, Buffer, Launch, Plan, Step
from graphopt.lowering.tiling import Tiles, choose_tiles
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.toolchain import Kernel


class Planner:
    """Does what no GPU affects once, and then makes a plan for each GPU asked of it."""

    def __init__(self, model: ir.Model, *, fallback: bool) -> None:
        """Rewrites `model` for the lowering."""
        optimize_in_place(model, Options(target="triton"))
        self.graph = graph = LoweredGraph(model)
        reasons = [item for part in graph.partitions.values() for item in part.reasons.items()]
        if reasons and not fallback:
            refused = listing([f"{describe(node)} ({reason})" for node, reason in reasons], most=5)
            raise UnsupportedError(f"fallback is off, and there is no kernel for {refused}")
        self._fallbacks = {
            round_: fallback_step(model, graph.facts, partition)
            for round_, partition in graph.partitions.items()
            if partition.outputs
        }
        stored = {buffer for step in self._fallbacks.values() for buffer in step.reads}
        order = sorted(graph.tensors.values(), key=lambda tensor: graph.round_of[tensor.id])
        self.nests = fuse(order, stored | set(graph.outputs.values()))

    def plan(self, gpu: Gpu) -> Plan:
        graph, kernels = self.graph, _Kernels()
        timeline: list[tuple[int, int, Step]] = [(n, 1, s) for n, s in self._fallbacks.items()]
        for nest in self.nests:
            timeline.append((graph.round_of[nest.output.id], 0, self._launch(nest, gpu, kernels)))
        steps = tuple(step for *_, step in sorted(timeline, key=lambda entry: entry[:2]))
        buffers = self._buffers(steps)
        arena_size = place_in_arena(buffers, steps)
        guards = tuple({guard.zero: guard for guard in reversed(graph.guards)}.values())[::-1]
        return Plan(gpu, buffers, steps, graph.outputs, guards, arena_size)

    def _buffers(self, steps: tuple[Step, ...]) -> dict[int, Buffer]:
        graph = self.graph
        needed = {*graph.outputs.values(), *(b for s in steps for b in (*s.reads, *s.writes))}
        buffers = {n: b for n, b in graph.given.items() if n in needed or b.storage == "input"}
        inputs = [buffer for buffer in buffers.values() if buffer.storage == "input"]
        from_inputs = symbols_of(*(size for buffer in inputs for size in buffer.shape or ()))
        for tensor in (nest.output for nest in self.nests):
            # The arena is laid out before the first step, and reused after the last.
            planned = symbols_of(*tensor.shape) <= from_inputs
            in_arena = planned and tensor.id not in graph.outputs.values()
            buffers[tensor.id] = Buffer("arena" if in_arena else "own", tensor.dtype, tensor.shape)
        return buffers

    def _launch(self, nest: Nest, gpu: Gpu, kernels: _Kernels) -> Launch:
        tensors, tiles = self.graph.tensors, choose_tiles(nest, gpu)
        narrow, wide = (generate(nest, tiles, tensors, wide=flag) for flag in (False, True))
        in_memory = [*(tensors[read] for read in narrow.reads), nest.output]
        limits: list[Dim] = [product(t.shape) * (t.dtype.bitwidth // 8) for t in in_memory]
        limits += [product(tensor.shape) for tensor in nest.fused]
        limits += [*narrow.sizes, *(-size for size in narrow.sizes)]
        limits = [size for size in dict.fromkeys(limits) if not at_most(size, SMALL_LIMIT - 1)]
        can_be_small = all(low(size) < SMALL_LIMIT for size in limits)
        return Launch(
            general=kernels.get(nest, wide, tiles, promises=False),
            fast=kernels.get(nest, narrow, tiles, promises=True) if can_be_small else None,
            small=tuple(limits),
            programs=narrow.programs if product(nest.output.shape) != 0 else 0,
            reads=narrow.reads,
            writes=(nest.output.id,),
            sizes=narrow.sizes,
        )


class _Kernels:
    """Names kernels. Launches with the same code, as in repeated layers, share one."""

    def __init__(self) -> None:
        self._known: dict[object, Kernel] = {}
        self._counts: Counter[tuple[str, bool]] = Counter()

    def get(self, nest: Nest, code: Generated, tiles: Tiles, *, promises: bool) -> Kernel:
        key = code.body, tuple(code.parameters.values()), tiles.num_warps, promises
        if key not in self._known:
            stem = "gemm" if nest.kind == "dot" else nest.kind
            name = f"{stem}_{self._counts[stem, promises]}{'' if promises else '_general'}"
            self._counts[stem, promises] += 1
            source = f"def {name}({', '.join(code.parameters)}):\n{code.body}"
            self._known[key] = Kernel(
                name, source, code.parameters, tiles.num_warps, tiles.num_stages, promises
            )
        return self._known[key]
