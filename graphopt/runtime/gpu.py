"""Runs kernels on the GPU at hand, as Triton compiles them or as a bundle stores them."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphopt.rocm.driver import Driver
from graphopt.rocm.gpus import KIB, Gpu, gpu_like
from graphopt.rocm.toolchain import CodeObject, Kernel, compile_kernel
from graphopt.runtime.launcher import Work

if TYPE_CHECKING:
    import torch

_REPEATS, _TRIALS = 20, 3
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
        self._driver: Driver | None = None
        self._lock, self._last_run = threading.Lock(), torch.cuda.Event()

    def launch(
        self, kernel: Kernel, programs: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        if self._driver is not None and kernel.name in self._driver:
            arguments = [*(tensor.data_ptr() for tensor in tensors), *sizes]
            return self._driver.launch(kernel.name, programs, arguments, self._stream())
        if kernel.name not in self._compiled:
            self._compiled[kernel.name] = compile_kernel(kernel, self.gpu)
        self._compiled[kernel.name][programs, 1, 1](*tensors, *sizes)
        return None

    def adopt(self, kernels: Mapping[str, Kernel], code: Mapping[str, CodeObject]) -> None:
        """From now on these kernels run from their stored code, and are not compiled."""
        driver = Driver(self.gpu, self.device.index)
        with self.in_turn():
            driver.enter()
            for name, kernel in kernels.items():
                driver.load(kernel, code[name])
        self._driver = driver

    def _stream(self) -> int:
        import torch

        return torch.cuda.current_stream().cuda_stream

    def capture(self, work: Work) -> Work:
        import torch

        graph = torch.cuda.CUDAGraph()  # A HIP graph, on ROCm.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def seconds(self, work: Work) -> float:
        """Of one launch, repeated in a graph so that Python's own time is left out."""
        import torch

        def repeat() -> None:
            for _ in range(_REPEATS):
                work()

        work()
        replay, times = self.capture(repeat), []
        for _ in range(_TRIALS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3 / _REPEATS)
        return min(times)

    def wait(self) -> None:
        self._last_run.synchronize()

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        import torch

        with self._lock, torch.cuda.device(self.device):
            if self._driver is not None:
                self._driver.enter()
            torch.cuda.current_stream().wait_event(self._last_run)
            try:
                yield
            finally:
                self._last_run.record()


def describe_device(properties: Any, *, is_rocm: bool) -> Gpu:
    units = properties.multi_processor_count
    if not is_rocm:
        arch = f"sm{properties.major}{properties.minor}"
        shared = getattr(properties, "shared_memory_per_block_optin", 48 * KIB)
        return replace(gpu_like(arch, units), lds_bytes=shared)
    arch = properties.gcnArchName.partition(":")[0]
    # On RDNA, HIP counts workgroup processors, which have two compute units each.
    return gpu_like(arch, units * (2 if arch.startswith(("gfx10", "gfx11", "gfx120")) else 1))
