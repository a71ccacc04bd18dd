"""Stands in for the GPU's math library, which Triton's interpreter lacks.

Each function is computed in float64 and then rounded, so it is at least as exact as a GPU's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "erf": lambda x: torch.from_numpy(x).erf().numpy(),
    "nearbyint": np.rint,
}


def _on_tiles(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*tiles: Any) -> Any:
        arrays = [tile.handle.data for tile in tiles]
        result = function(*(x.astype(np.float64) for x in arrays)).astype(arrays[0].dtype)
        like = [tile for tile in tiles if tile.shape] or tiles
        kind = tl.block_type(like[0].dtype, list(result.shape)) if like[0].shape else like[0].type
        return tl.tensor(TensorHandle(result, like[0].dtype), kind)

    return call


class _Library:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _on_tiles(_NOT_IN_NUMPY.get(name) or getattr(np, name))


LIBDEVICE = _Library()
