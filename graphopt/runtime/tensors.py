"""Between NumPy and torch, without copying. Neither knows the other's bfloat16."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

if TYPE_CHECKING:
    import torch

_BFLOAT16 = ir.DataType.BFLOAT16.numpy()


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_type(dtype: ir.DataType | None) -> torch.dtype:
    import torch

    assert dtype is not None
    return getattr(torch, dtype.numpy().name)


def to_numpy(value: Any) -> Any:
    if not is_torch(value):
        return value
    if value.dtype == torch_type(ir.DataType.BFLOAT16):
        return to_numpy(value.detach().view(torch_type(ir.DataType.INT16))).view(_BFLOAT16)
    return value.detach().cpu().numpy()


def to_torch(value: Any, device: Any) -> Any:
    """What torch cannot hold, such as strings and sequences, stays as it is."""
    import torch

    if isinstance(value, np.ndarray) and value.dtype == _BFLOAT16:
        return to_torch(value.view(np.int16), device).view(torch.bfloat16)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isbuiltin < 2:
        value = torch.from_numpy(np.require(value, requirements=["C", "A", "W", "E"]))
    return value.detach().to(device) if is_torch(value) else value
