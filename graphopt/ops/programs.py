"""Each function is a small graph, compiled once for each of its static sizes and each device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import onnx_ir as ir
import torch

from graphopt.errors import GraphoptError
from graphopt.rocm.table_files import load_table
from graphopt.runtime.program import Program, make_program


def run(
    make: Callable[..., ir.Model], feed: Mapping[str, torch.Tensor], **settings: Hashable
) -> dict[str, torch.Tensor]:
    device = next(iter(feed.values())).device
    return _program(make, device, **settings).run(feed)


@lru_cache(maxsize=256)
def _program(make: Callable[..., ir.Model], device: torch.device, **settings: Any) -> Program:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        tuned = partial(load_table, None)
        return make_program(make(**settings), "triton", fallback=False, tuned=tuned)


def type_name(name: str, dtype: object, allowed: Collection[str]) -> str:
    if (found := str(dtype).removeprefix("torch.")) not in allowed:
        raise GraphoptError(f"{name} has type {found}, but must have one of {', '.join(allowed)}")
    return found


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise GraphoptError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def require_shape(name: str, tensor: torch.Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise GraphoptError(f"{name} has shape {list(tensor.shape)}, but must have {wanted}")
