"""Stand-ins for torch.cuda, Triton's launcher and HIP, behind which the interpreter does the work."""

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from types import SimpleNamespace

import msgpack
import torch

from graphopt.lowering.schedule.kernel_table import KernelTable
from graphopt.rocm import driver
from graphopt.rocm.limits import grid_of
from graphopt.runtime.launchers import choice, gpu, hip_graphs
from graphopt.runtime.launchers.interpreter import Interpreter
from tests.pretended_streams import Streams

_NOTE_SECTION, _METADATA_NOTE = 7, 32


def metadata_of(hsaco):
    """What the code object says of itself, in its ELF note."""
    (table,), (size, count) = (
        struct.unpack_from("<Q", hsaco, 40),
        struct.unpack_from("<HH", hsaco, 58),
    )
    for section in range(count):
        kind, start = struct.unpack_from("<4xI16xQ", hsaco, table + section * size)
        if kind == _NOTE_SECTION:
            name, length, note = struct.unpack_from("<III", hsaco, start)
            assert note == _METADATA_NOTE
            start += 12 + -(-name // 4) * 4
            return msgpack.unpackb(hsaco[start : start + length])
    raise AssertionError("the code object has no metadata")


class Hip:
    """C functions with HIP's signatures. A launch is decoded by the code object's own metadata."""

    def __init__(self):
        self.modules, self.launches, self.callbacks, self.status = [], [], [], 0
        handle = POINTER(c_void_p)
        signatures = {
            "hipModuleLoadData": (self.load, handle, c_void_p),
            "hipModuleGetFunction": (self.find, handle, c_void_p, c_char_p),
            "hipModuleLaunchKernel": (
                self.launch,
                c_void_p,
                *[c_uint] * 7,
                c_void_p,
                handle,
                c_void_p,
            ),
            "hipGetLastError": (lambda: 0,),
        }
        for name, (function, *types) in signatures.items():
            self.callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(function))
            # As from a real library, the caller gets a function whose argument types are unknown.
            untyped = type("Function", (ctypes._CFuncPtr,), {"_flags_": 1, "_restype_": c_int})
            setattr(self, name, ctypes.cast(self.callbacks[-1], untyped))

    def load(self, module, image):
        table, size, count = struct.unpack_from("<40xQ10xHH", ctypes.string_at(image, 64))
        self.modules.append(metadata_of(ctypes.string_at(image, table + size * count)))
        module[0] = len(self.modules) << 40
        return self.status

    def find(self, function, module, name):
        function[0] = module
        return self.modules[(module >> 40) - 1]["amdhsa.kernels"][0][".name"] != name.decode()

    def launch(self, function, *rest):
        *shape, stream, parameters, extra = rest
        module = self.modules[(function >> 40) - 1]
        values = [
            (
                x[".value_kind"],
                int.from_bytes(ctypes.string_at(parameters[n], x[".size"]), "little", signed=True),
            )
            for n, x in enumerate(module["amdhsa.kernels"][0][".args"])
            if not x[".value_kind"].startswith("hidden_")  # HIP fills these in itself.
        ]
        self.launches.append((module, shape, stream, values, extra))
        return 0


class PretendedGpu:
    def __init__(self, monkeypatch):
        self.arch, self.units, self.hip, self.compiled = "gfx942", 80, Hip(), []
        self.streams, self.sources, self.lacks = Streams(monkeypatch), {}, None
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", self.properties)
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(choice, "_DRIVER_FILES", ["/"])
        monkeypatch.setattr(choice, "_substitutes", [])
        monkeypatch.setattr(gpu, "compile_kernel", self.compile)
        monkeypatch.setattr(gpu, "missing_build_tool", lambda _: self.lacks)
        monkeypatch.setattr(gpu, "_COMPILED", {})
        monkeypatch.setattr(hip_graphs, "_RETIRED", [])
        monkeypatch.setattr(
            hip_graphs, "_capture_stream", cache(hip_graphs._capture_stream.__wrapped__)
        )
        monkeypatch.setattr(driver, "_MODULES", {})
        monkeypatch.setattr(driver, "open_library", lambda _: self.hip)
        begin, launch, name = (
            gpu.GpuLauncher.__init__,
            gpu.GpuLauncher.launch,
            KernelTable.get,
        )

        def on_the_cpu(launcher):
            begin(launcher)
            launcher.device = torch.device("cpu")

        def remembered(*arguments, **named):
            kernel = name(*arguments, **named)
            return self.sources.setdefault(kernel.name, kernel)

        def checked(launcher, kernel, programs, tensors, sizes):
            before = len(self.hip.launches)
            launch(launcher, kernel, programs, tensors, sizes)
            if len(self.hip.launches) > before:
                self.check_last_launch(kernel, programs, tensors, sizes)
                self.interpret(self.sources[kernel.name], programs, tensors, sizes)

        monkeypatch.setattr(gpu.GpuLauncher, "__init__", on_the_cpu)
        monkeypatch.setattr(gpu.GpuLauncher, "launch", checked)
        monkeypatch.setattr(KernelTable, "get", remembered)

    def properties(self, _):
        return SimpleNamespace(gcnArchName=f"{self.arch}:xnack-", multi_processor_count=self.units)

    def check_last_launch(self, kernel, programs, tensors, sizes):
        module, (*grid, threads, y, z, lds), stream, values, extra = self.hip.launches[-1]
        (own,) = module["amdhsa.kernels"]
        assert module["amdhsa.target"].endswith(self.arch)
        assert (own[".name"], grid, y, z, stream, extra) == (
            kernel.name,
            list(grid_of(programs, kernel.num_warps)),
            1,
            1,
            torch.cuda.current_stream().cuda_stream,
            None,
        )
        assert (
            threads == own[".max_flat_workgroup_size"] == kernel.num_warps * own[".wavefront_size"]
        )
        assert lds + own[".group_segment_fixed_size"] <= gpu.gpu_like(self.arch, 1).lds_bytes
        pointers = [("global_buffer", tensor.data_ptr()) for tensor in tensors]
        assert values == [
            *pointers,
            *(("by_value", size) for size in sizes),
            *[("global_buffer", 0)] * 2,
        ]

    def compile(self, kernel, _):
        self.compiled.append(kernel.name)
        loaded_on = torch.cuda.current_device()

        def launcher(_, grid):
            assert torch.cuda.current_device() == loaded_on, "a kernel runs on another's device"
            count = sum(kind.startswith("*") for kind in kernel.parameters.values())
            return lambda *given: self.interpret(
                kernel, grid[0] * grid[1], given[:count], given[count:]
            )

        return type("Compiled", (), {"__getitem__": launcher})()

    def interpret(self, kernel, programs, tensors, sizes):
        def run(*arguments):
            self.streams.milliseconds += self.milliseconds(kernel, programs)
            Interpreter().launch(kernel, programs, *arguments)

        self.streams.enqueue(run, list(tensors), list(sizes))

    def milliseconds(self, kernel, programs):
        """The GPU's clock runs only while a kernel does: a microsecond for each program."""
        return programs * 1e-3
