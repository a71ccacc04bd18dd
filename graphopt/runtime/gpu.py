"""Runs kernels on the GPU at hand, through the launchers of Triton's compiled kernels."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphopt.rocm.gpus import GPUS, KIB, Gpu
from graphopt.rocm.toolchain import Kernel, compile_kernel

if TYPE_CHECKING:
    import torch

_DRIVER_FILES = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")


def has_gpu() -> bool:
    # Importing torch takes seconds, so Linux is first asked whether there is any driver.
    if os.name == "posix" and not any(map(os.path.exists, _DRIVER_FILES)):
        return False
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        return False
    import torch

    return torch.cuda.is_available()


class GpuLauncher:
    def __init__(self) -> None:
        import torch

        self.device = torch.device("cuda", torch.cuda.current_device())  # ROCm's name for it too.
        properties = torch.cuda.get_device_properties(self.device)
        self.gpu = describe_device(properties, is_rocm=torch.version.hip is not None)
        self.name = self.gpu.arch
        self._compiled: dict[str, Any] = {}

    def launch(
        self, kernel: Kernel, programs: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        import torch

        if kernel.name not in self._compiled:
            self._compiled[kernel.name] = compile_kernel(kernel, self.gpu)
        with torch.cuda.device(self.device):
            self._compiled[kernel.name][programs, 1, 1](*tensors, *sizes)


def describe_device(properties: Any, *, is_rocm: bool) -> Gpu:
    units = properties.multi_processor_count
    if not is_rocm:
        return Gpu(f"sm{properties.major}{properties.minor}", 32, units, 48 * KIB, "cuda")
    arch = properties.gcnArchName.partition(":")[0]
    similar = GPUS.get(arch) or GPUS["gfx90a" if arch.startswith("gfx9") else "gfx1100"]
    return replace(similar, arch=arch, compute_units=units)
