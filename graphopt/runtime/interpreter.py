"""Runs kernels on the CPU in Triton's interpreter, with every load and store bounds-checked.

TRITON_INTERPRET=1 would stop the same process from compiling, so the interpreter is entered
directly, through API that Triton does not promise to keep.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import JITFunction, interpreter

from graphopt.rocm.gpus import DEFAULT_GPU
from graphopt.rocm.toolchain import Kernel, load_function

_ONE_AT_A_TIME = threading.Lock()  # The interpreter patches Triton's globals while it runs.


class Interpreter:
    name = "interpreter"
    device = torch.device("cpu")
    gpu = DEFAULT_GPU

    def launch(
        self, kernel: Kernel, programs: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        function = interpreter.InterpretedFunction(load_function(kernel.name, kernel.source))
        with _ONE_AT_A_TIME, ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))
            stack.enter_context(patch.object(JITFunction, "__call__", _call_interpreted))
            stack.enter_context(_checked("load", mask_at=0, tensors=tensors[:-1]))
            stack.enter_context(_checked("store", mask_at=1, tensors=tensors[-1:]))
            function[(programs,)](*tensors, *sizes)


def _call_interpreted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Triton's own helpers, such as tl.sum, are JIT functions too."""
    return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)


def _checked(access: str, mask_at: int, tensors: Sequence[torch.Tensor]) -> Any:
    """Without this, an access out of bounds would touch the process's own memory."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
    original = getattr(interpreter.InterpreterBuilder, f"create_masked_{access}")

    def check(builder: Any, pointers: Any, *rest: Any, **options: Any) -> Any:
        mask = rest[mask_at]
        mask.data = mask.data.astype(bool)  # A scalar comparison is spread out as integers.
        live = pointers.data[mask.data]
        if live.size:
            first, last = int(live.min()), int(live.max())
            if not any(start <= first and last < end for start, end in spans):
                raise IndexError(f"a {access} is outside the kernel's buffers")
        return original(builder, pointers, *rest, **options)

    return patch.object(interpreter.InterpreterBuilder, f"create_masked_{access}", check)
