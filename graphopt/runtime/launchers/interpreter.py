"""Runs kernels on the CPU in Triton's interpreter, with every access bounds-checked.

TRITON_INTERPRET=1 would stop the same process from compiling, so the interpreter is entered
directly, through API that Triton does not promise to keep.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import torch
import triton.language as tl
from triton.runtime import JITFunction, interpreter

from graphopt.ir.dtypes import FNUZ, OCP
from graphopt.rocm.gpus import DEFAULT_GPU, Gpu
from graphopt.rocm.limits import grid_of
from graphopt.rocm.toolchain import TRITON_LOCK, Kernel, load_function
from graphopt.runtime.launchers.base import Launcher, Work
from graphopt.runtime.launchers.libdevice import LIBDEVICE

_BFLOAT16 = ir.DataType.BFLOAT16.numpy()
_HELD_AS_BITS = {"bf16": _BFLOAT16, "fp8e4nv": OCP.numpy(), "fp8e4b8": FNUZ.numpy()}
# Its checks for overflow report nothing outside debug mode, and double the time.
_OPTIONS = {"sanitize_overflow": False, "allowed_dot_input_precisions": ("ieee", "bf16x6")}
_Builder = interpreter.InterpreterBuilder


class Interpreter(Launcher):
    name = "interpreter"
    device = torch.device("cpu")

    def __init__(self, gpu: Gpu = DEFAULT_GPU) -> None:
        super().__init__()
        self.gpu = gpu

    def launch(
        self, kernel: Kernel, programs: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        """Loads may touch only what the kernel reads, so no program sees another's stores."""
        function = _interpreted(kernel.name, kernel.source)
        first_output = sum(name.startswith("in") for name in kernel.parameters)
        reads, writes = tensors[:first_output], tensors[first_output:]
        builder = interpreter.interpreter_builder
        with TRITON_LOCK, np.errstate(all="ignore"), ExitStack() as stack:
            for change in (
                warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # Of NaN.
                patch.object(JITFunction, "__call__", _call_interpreted),
                patch.object(builder, "options", replace(builder.options, **_OPTIONS)),
                _checked("masked_load", reads, pointers_at=0, mask_at=1),
                _checked("masked_store", writes, pointers_at=0, mask_at=2),
                _checked("atomic_rmw", writes, pointers_at=1, mask_at=3),
                _wrapped("create_splat", _splat),
                _wrapped("cast_impl", _cast),
                _wrapped("create_dot", _dot),
            ):
                stack.enter_context(change)
            function[grid_of(programs, kernel.num_warps)](*tensors, *sizes)

    def capture(self, work: Work) -> Work:
        return work

    def fits(self, kernel: Kernel, gpu: Gpu) -> bool:
        """It compiles nothing, so the tiling's own estimate stands."""
        return True

    def can_run(self, gpu: Gpu) -> bool:
        return True


@lru_cache(maxsize=1024)
def _interpreted(name: str, source: str) -> Any:
    function = load_function(name, source, libdevice=LIBDEVICE, range=_range)
    return interpreter.InterpretedFunction(function)


def _call_interpreted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Triton's own helpers, such as tl.sum, are JIT functions too."""
    return _rewritten(function.fn)(*args, **kwargs)


@cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _range(*bounds: Any) -> range:
    """Triton 3.6 cannot make a tensor an index under NumPy 2.4."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


def _wrapped(method: str, wrapper: Callable[..., Any]) -> Any:
    original = getattr(_Builder, method)
    return patch.object(_Builder, method, lambda *args, **named: wrapper(original, *args, **named))


def _checked(access: str, tensors: Sequence[torch.Tensor], pointers_at: int, mask_at: int) -> Any:
    """Without this, an access out of bounds would touch the process's own memory."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]

    def check(original: Any, builder: Any, *args: Any, **options: Any) -> Any:
        live = args[pointers_at].data[args[mask_at].data]
        if live.size:
            first, last = int(live.min()), int(live.max())
            if not any(start <= first and last < end for start, end in spans):
                raise IndexError(f"a {access} is outside the kernel's buffers")
        return original(builder, *args, **options)

    return _wrapped(f"create_{access}", check)


def _splat(original: Any, builder: Any, tile: Any, scalar: Any) -> Any:
    """The interpreter gives a comparison its operands' type, and spreads it out as that."""
    if scalar.data.dtype == bool:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return original(builder, tile, scalar)


def _widened(handle: Any) -> Any:
    """The interpreter holds narrow floats as their bits, and would compute with those."""
    if (dtype := _HELD_AS_BITS.get(handle.dtype.scalar.name)) is None:
        return handle
    return interpreter.TensorHandle(handle.data.view(dtype).astype(np.float32), tl.float32)


def _cast(original: Any, builder: Any, source: Any, target: Any) -> Any:
    if target.scalar != tl.bfloat16:
        return original(builder, _widened(source), target)
    rounded = _widened(source).data.astype(np.float32).astype(_BFLOAT16)
    return interpreter.TensorHandle(rounded.view(np.uint16), tl.bfloat16)


def _dot(original: Any, builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    return original(builder, _widened(left), _widened(right), *rest)
