"""One description for each GPU architecture. Tiling reads nothing else about the hardware."""

from __future__ import annotations

from dataclasses import dataclass

from graphopt.errors import GraphoptError, quote

KIB = 1024


@dataclass(frozen=True)
class Gpu:
    arch: str
    wave_size: int
    compute_units: int
    lds_bytes: int
    """Shared memory for one workgroup."""
    backend: str = "hip"


GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("gfx90a", 64, 110, 64 * KIB),
        Gpu("gfx942", 64, 304, 64 * KIB),
        Gpu("gfx950", 64, 256, 160 * KIB),
        Gpu("gfx1100", 32, 96, 64 * KIB),
        Gpu("gfx1201", 32, 64, 64 * KIB),
    )
}
DEFAULT_GPU = GPUS["gfx942"]
"""The interpreter runs the tiles that this GPU would get."""


def gpu_named(arch: str) -> Gpu:
    if arch.lower() not in GPUS:
        raise GraphoptError(f"unknown architecture {quote(arch)}; choose from {', '.join(GPUS)}")
    return GPUS[arch.lower()]
