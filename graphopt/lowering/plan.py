"""The launch plan: plain data that the interpreter, a GPU and a bundle all execute alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx
import onnx_ir as ir

from graphopt.ir import weights
from graphopt.ir.dims import Shape
from graphopt.ir.polynomial import Dim, product
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.toolchain import Kernel

ALIGNMENT = 16
SMALL_LIMIT = (1 << 31) - (1 << 20)
"""Below this, bytes and elements are counted in 32 bits, with room for a tile's overhang."""

Storage = Literal["input", "weight", "arena", "own", "fallback"]


class Guard(NamedTuple):
    """A feed is valid only if `zero` comes to 0."""

    zero: Dim
    message: str


@dataclass
class Buffer:
    """A contiguous tensor in memory. Only a fallback's may lack a known type or shape."""

    storage: Storage
    dtype: ir.DataType | None
    shape: Shape | None
    name: str = ""
    data: weights.Tensor | None = None
    """A weight, or an input's default."""
    offset: Dim = 0
    """In the arena, in bytes."""

    @property
    def size(self) -> Dim:
        assert self.dtype is not None and self.shape is not None
        return product(self.shape) * (self.dtype.bitwidth // 8)


@dataclass(frozen=True)
class Launch:
    general: Kernel
    """Right for any alignment and any size."""
    fast: Kernel | None
    """Needs every buffer aligned to ALIGNMENT, and all of `small` below SMALL_LIMIT."""
    small: tuple[Dim, ...]
    programs: Dim
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    sizes: tuple[Dim, ...]
    """The kernel's arguments are `reads`, then `writes`, then these."""


@dataclass(frozen=True)
class Fallback:
    """Nodes that run in ONNX Runtime."""

    model: onnx.ModelProto
    inputs: dict[str, int]
    outputs: dict[str, int]
    reasons: tuple[tuple[str, str], ...]
    """The operator of each node, and why it has no kernel."""

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple(self.inputs.values())

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(self.outputs.values())


Step = Launch | Fallback


@dataclass(frozen=True)
class Plan:
    gpu: Gpu
    buffers: dict[int, Buffer]
    steps: tuple[Step, ...]
    outputs: dict[str, int]
    guards: tuple[Guard, ...]
    arena_size: Dim

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step for step in self.steps if isinstance(step, Fallback)]

    @property
    def kernels(self) -> dict[str, Kernel]:
        variants = (kernel for launch in self.launches for kernel in (launch.fast, launch.general))
        return {kernel.name: kernel for kernel in variants if kernel is not None}
