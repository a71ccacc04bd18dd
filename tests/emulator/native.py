"""Builds translated kernels and the C runtime with clang, and runs them on CPU tensors."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

from .errors import KernelFault, NotEmulated
from .translate import translate

_HERE = Path(__file__).parent
_OLDEST_CLANG = 22
_FLAGS = ("-shared", "-fPIC", "-fno-plt", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off")
_LINKING = ("-lm", "-Wl,-z,defs")  # A function that nothing defines is an error at once.
_RUNTIME_FLAGS = ("-O2", "-fno-math-errno", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic")
# Triton has optimized the kernel. To do so again might change what it computes.
_KERNEL_FLAGS = ("-O1", "-Xclang", "-disable-llvm-passes", "-Wno-override-module")
_NULL_POINTERS = 2  # For scratch memory, after the kernel's own arguments.
_SCALARS = {"fp16": "<e6x", "fp32": "<f4x", "fp64": "<d"}
_ACQUIRES = re.compile(r'(?<!"workgroup"\))(?<!"wavefront"\)) (acquire|acq_rel|seq_cst)\b')
_ONE_AT_A_TIME = threading.Lock()  # The runtime's state is global.


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
        ("writable", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("regions", ctypes.POINTER(_Region)),
        ("region_count", ctypes.c_uint32),
        ("grid", ctypes.c_uint32 * 3),
        ("threads", ctypes.c_uint32),
        ("wave_size", ctypes.c_uint32),
        ("lds_bytes", ctypes.c_uint32),
        ("finds_races", ctypes.c_bool),
        ("message", ctypes.c_char * 512),
    )


class Executable:
    """One of Triton's CompiledKernels for an AMD GPU, ready to run here."""

    def __init__(self, compiled: Any) -> None:
        self._metadata = metadata = compiled.metadata
        if metadata.target.backend != "hip":
            raise NotEmulated(f"only AMD GPUs are emulated, not {metadata.target.backend}")
        source = compiled.src
        self._parameters = {n: t for n, t in source.signature.items() if t != "constexpr"}
        self._hints = {source.fn.arg_names[i]: dict(x) for (i, *_), x in source.attrs.items()}
        # Workgroups that acquire each other's stores may share memory, in an order not traced here.
        self._finds_races = not _ACQUIRES.search(compiled.asm["llir"])
        try:
            text = translate(
                compiled.asm["llir"], metadata.target.arch, fuses=metadata.enable_fp_fusion
            )
            path = _built({"kernel.ll": text}, [*_KERNEL_FLAGS, str(_runtime_path())])
        except NotEmulated as error:
            raise NotEmulated(f"{self}: {error}") from None
        self._entry = ctypes.cast(_load(path).entry, ctypes.c_void_p)

    def __str__(self) -> str:
        return f"{self._metadata.name} on {self._metadata.target.arch}"

    def run(
        self,
        grid: Sequence[int],
        arguments: Sequence[torch.Tensor | float],
        read_only: Collection[str] = (),
    ) -> None:
        """The kernel may touch only the tensors, and may not write those named in `read_only`."""
        named = dict(zip(self._parameters, arguments, strict=True))
        threads = self._metadata.num_warps * self._metadata.target.warp_size
        if max(grid[0] * threads, *grid) >= 1 << 32 or min(grid) < 1:
            raise KernelFault(f"{self}: HIP refuses a grid of {list(grid)} by {threads} work-items")
        regions = [
            _Region(x.data_ptr(), extent(x), name not in read_only, name.encode())
            for name, x in named.items()
            if isinstance(x, torch.Tensor)
        ]
        launch = _Launch(
            self._entry,
            b"".join(self._packed(*item) for item in named.items()) + bytes(8 * _NULL_POINTERS),
            (_Region * len(regions))(*regions),
            len(regions),
            (*grid, 1, 1)[:3],
            threads,
            self._metadata.target.warp_size,
            self._metadata.shared,
            self._finds_races,
        )
        with _ONE_AT_A_TIME:
            went_well = _runtime().run(ctypes.byref(launch))
        if not went_well:
            message = launch.message.decode()
            error = NotEmulated if message.endswith("not emulated") else KernelFault
            raise error(f"{self}: {message}")

    def _packed(self, name: str, value: torch.Tensor | float) -> bytes:
        """An argument's 8 bytes, once it is seen to be what the compiler was promised."""
        kind, hints = self._parameters[name], self._hints.get(name, {})
        if isinstance(value, torch.Tensor):
            if "tt.pointer_range" in hints and extent(value) >= 1 << 31:
                raise KernelFault(f"{self}: {name} was promised to be under 2 GiB")
            number = value.data_ptr()
        elif kind in _SCALARS:
            return struct.pack(_SCALARS[kind], value)
        else:
            number, bits = int(value), int(kind[1:])
            least = -(1 << bits - 1) if kind[0] == "i" and bits > 1 else 0
            if not least <= number < least + (1 << bits):
                raise KernelFault(f"{self}: {name} is {number}, which is no {kind}")
        if number % (multiple := hints.get("tt.divisibility", 1)):
            raise KernelFault(f"{self}: misaligned: {name} was promised a multiple of {multiple}")
        return (number % (1 << 64)).to_bytes(8, "little")


def extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to its last. The rest of its storage is another's."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


@cache
def _runtime_path() -> Path:
    sources = {path.name: path.read_text() for path in sorted(_HERE.glob("*.[ch]"))}
    return _built(sources, _RUNTIME_FLAGS)


@cache
def _runtime() -> ctypes.CDLL:
    library = _load(_runtime_path())
    library.run.restype = ctypes.c_bool
    return library


def _load(path: Path) -> ctypes.CDLL:
    # The runtime's names are short, so it must be searched before the rest of the process.
    return ctypes.CDLL(str(path), os.RTLD_NOW | os.RTLD_DEEPBIND)


@cache
def _clang() -> tuple[str, str]:
    """Its path and its version. An older one cannot read the IR that Triton writes."""
    for path in filter(None, map(shutil.which, ("clang-22", "clang"))):
        version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if (found := re.search(r"clang version (\d+)", version)) and int(found[1]) >= _OLDEST_CLANG:
            return path, version
    raise NotEmulated(f"clang {_OLDEST_CLANG} is not installed")


@cache
def obstacle() -> str | None:
    """Why the emulator cannot run on this machine, or None if it can."""
    info = Path("/proc/cpuinfo")
    if not info.exists() or not {"avx2", "fma", "f16c"} <= set(info.read_text().split()):
        return "this is not Linux on an x86-64 CPU with AVX2"
    try:
        _clang()
    except NotEmulated as error:
        return str(error)
    return None


def _built(sources: dict[str, str], flags: Sequence[str]) -> Path:
    """A shared library, which is kept in Triton's cache under a hash of all that made it."""
    clang, version = _clang()
    inputs = [name for name in sources if not name.endswith(".h")]
    command = [
        clang,
        "-fno-crash-diagnostics",
        *_FLAGS,
        *inputs,
        *flags,
        *_LINKING,
        "-o",
        "built.so",
    ]
    digest = hashlib.sha256(repr((version, command, sources)).encode()).hexdigest()
    path = Path(triton.knobs.cache.dir, "emulator", f"{digest[:32]}.so").absolute()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            for name, text in sources.items():
                Path(folder, name).write_text(text)
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise NotEmulated(f"clang could not build it: {done.stderr[:2000]}")
            Path(folder, "built.so").replace(path)
    return path
