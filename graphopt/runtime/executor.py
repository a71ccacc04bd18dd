"""Executes a launch plan on torch tensors. The host computes sizes, never a tensor's values."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import torch

from graphopt import progress
from graphopt.errors import GraphoptError, quote
from graphopt.ir.dims import ShapeConflict, Symbol
from graphopt.ir.polynomial import Atom, Dim, atom_of, evaluate, symbols_of
from graphopt.lowering.graph import KERNEL_TYPES
from graphopt.lowering.plan import ALIGNMENT, SMALL_LIMIT, Buffer, Fallback, Guard, Launch, Plan
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.toolchain import Kernel
from graphopt.runtime.fallback import FallbackRunner
from graphopt.runtime.feeds import is_torch, to_numpy

_REMEMBERED_SHAPES = 64


class Launcher(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def gpu(self) -> Gpu: ...

    def launch(
        self, kernel: Kernel, programs: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None: ...


class _Sizes:
    """The values of a run's symbols, and of the sizes computed from them so far."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self.symbols: dict[Atom, int] = {}
        self.known: dict[Dim, int] = {}
        self._pending = list(guards)

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self.known:
            try:
                self.known[dim] = evaluate(dim, self.symbols)
            except ShapeConflict as conflict:
                raise GraphoptError(f"the feed does not suit the model: {conflict}") from None
        return self.known[dim]

    def learn(self, buffer: Buffer, value: Any) -> None:
        for size, actual in zip(buffer.shape or (), value.shape if buffer.shape else ()):
            if isinstance(atom := atom_of(size), Symbol):
                self.symbols.setdefault(atom, actual)

    def verify(self, buffer: Buffer, value: Any) -> None:
        shape = buffer.shape
        if shape is None or not symbols_of(*shape) <= self.symbols.keys():
            return
        if (expected := list(map(self, shape))) != (actual := list(value.shape)):
            raise GraphoptError(f"{quote(buffer.name)} has shape {actual}, not {expected}")

    def check_guards(self) -> None:
        """A guard is checked once its symbols are known, before any launch that needs it."""
        waiting = []
        for guard in self._pending:
            if not (needed := symbols_of(guard.zero)) <= self.symbols.keys():
                waiting.append(guard)
            elif self(guard.zero):
                values = ", ".join(f"{atom} = {self.symbols[atom]}" for atom in sorted(needed))
                raise GraphoptError(f"{guard.message} (with {values})")
        self._pending = waiting


class Executor:
    def __init__(self, plan: Plan, launcher: Launcher) -> None:
        self.plan, self._launcher = plan, launcher
        self._stored = {
            number: self._upload(buffer, buffer.data.numpy())
            for number, buffer in plan.buffers.items()
            if buffer.data is not None
        }
        self._fallbacks = {
            time: FallbackRunner(step)
            for time, step in enumerate(plan.steps)
            if isinstance(step, Fallback)
        }
        self._last_read = {n: time for time, step in enumerate(plan.steps) for n in step.reads}
        self._known: dict[tuple[int, ...], dict[Dim, int]] = {}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        plan, values = self.plan, dict(self._stored)
        inputs = {n: buffer for n, buffer in plan.buffers.items() if buffer.storage == "input"}
        values |= {n: self._upload(b, feed[b.name]) for n, b in inputs.items() if b.name in feed}
        sizes = self._sizes(inputs, values)
        arena = torch.empty(sizes(plan.arena_size), dtype=torch.uint8, device=self._launcher.device)
        results = set(plan.outputs.values())
        for time, step in enumerate(plan.steps):
            progress.report("running", time, len(plan.steps))
            if isinstance(step, Launch):
                values |= {n: self._allocate(plan.buffers[n], sizes, arena) for n in step.writes}
                self._launch(step, [values[n] for n in (*step.reads, *step.writes)], sizes)
            else:
                values |= self._fall_back(self._fallbacks[time], values, sizes)
            for number in set(step.reads) - results:
                if self._last_read[number] == time:
                    del values[number]
        return self._outputs(values)

    def _sizes(self, inputs: Mapping[int, Buffer], values: Mapping[int, Any]) -> _Sizes:
        sizes = _Sizes(self.plan.guards)
        for number, buffer in inputs.items():
            sizes.learn(buffer, values[number])
        if not self._fallbacks:  # Only a fallback makes sizes depend on more than the feed's.
            if len(self._known) >= _REMEMBERED_SHAPES:
                self._known.clear()
            sizes.known = self._known.setdefault(tuple(sizes.symbols.values()), {})
        for number, buffer in inputs.items():
            sizes.verify(buffer, values[number])
        sizes.check_guards()
        return sizes

    def _launch(self, step: Launch, tensors: list[torch.Tensor], sizes: _Sizes) -> None:
        programs = sizes(step.programs)
        if not programs or not tensors[-1].numel():
            return
        promises_hold = all(tensor.data_ptr() % ALIGNMENT == 0 for tensor in tensors) and all(
            sizes(size) < SMALL_LIMIT for size in step.small
        )
        kernel = step.fast if step.fast and promises_hold else step.general
        raw = [t.view(torch.uint8) if t.dtype == torch.bool else t for t in tensors]
        self._launcher.launch(kernel, programs, raw, [sizes(size) for size in step.sizes])

    def _fall_back(
        self, runner: FallbackRunner, values: Mapping[int, Any], sizes: _Sizes
    ) -> dict[int, Any]:
        step, buffers = runner.step, self.plan.buffers
        results = runner.run({name: to_numpy(values[n]) for name, n in step.inputs.items()})
        made = {number: results[name] for name, number in step.outputs.items()}
        for number, value in made.items():
            sizes.learn(buffers[number], value)
        for number, value in made.items():
            sizes.verify(buffers[number], value)
        sizes.check_guards()
        return {number: self._upload(buffers[number], value) for number, value in made.items()}

    def _allocate(self, buffer: Buffer, sizes: _Sizes, arena: torch.Tensor) -> torch.Tensor:
        assert buffer.dtype is not None and buffer.shape is not None
        dtype, shape = _torch_type(buffer.dtype), [sizes(size) for size in buffer.shape]
        if buffer.storage == "own":
            return torch.empty(shape, dtype=dtype, device=arena.device)
        start = sizes(buffer.offset)
        return arena[start : start + sizes(buffer.size)].view(dtype).view(shape)

    def _upload(self, buffer: Buffer, value: Any) -> Any:
        """What no kernel can read stays on the host, for the fallbacks."""
        if buffer.dtype not in KERNEL_TYPES:
            return value
        if not is_torch(value):
            value = torch.from_numpy(np.require(value, requirements=["C", "A", "W", "E"]))
        return value.detach().to(self._launcher.device).contiguous()

    def _outputs(self, values: Mapping[int, Any]) -> dict[str, Any]:
        """Each output owns its memory, even one that repeats an input, a weight or another."""
        outputs, seen = {}, set()
        for name, number in self.plan.outputs.items():
            value = values[number]
            if number in seen or self.plan.buffers[number].storage in ("input", "weight"):
                value = value.clone() if is_torch(value) else copy.deepcopy(value)
            outputs[name] = value
            seen.add(number)
        return outputs


def _torch_type(dtype: ir.DataType) -> torch.dtype:
    return getattr(torch, dtype.numpy().name)
