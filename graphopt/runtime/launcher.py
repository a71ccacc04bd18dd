"""What runs kernels: a GPU, or the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from graphopt.rocm.gpus import Gpu
from graphopt.rocm.toolchain import Kernel

if TYPE_CHECKING:
    import torch

Work = Callable[[], None]


class Launcher(Protocol):
    name: str
    device: torch.device
    gpu: Gpu

    def launch(
        self, kernel: Kernel, programs: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None: ...

    def capture(self, work: Work) -> Work:
        """A cheaper way to repeat the launches of `work`, which has run once. Nothing runs now."""

    def in_turn(self) -> AbstractContextManager[object]:
        """Runs share an arena, so each waits for the last, on whatever thread or stream it was."""
