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
    bandwidth: float
    """The memory's peak, in bytes a second."""
    unit_flops: tuple[float, float, float]
    """One compute unit's peak on products of 8-bit, 16-bit and 32-bit operands."""
    registers: int = 256
    """32-bit vector registers that one lane can have."""
    float32_matrix: bool = False
    """Whether it has matrix instructions for exact float32. All have them for narrower types."""

    @property
    def backend(self) -> str:
        return "cuda" if self.arch.startswith("sm") else "hip"

    def peak_flops(self, operand_bytes: int) -> float:
        return self.compute_units * self.unit_flops[operand_bytes.bit_length() - 1]


def _described(
    arch: str, wave: int, units: int, lds_kib: int, terabytes: float, *teraflops: float
) -> Gpu:
    int8, half, single = (peak * 1e12 / units for peak in teraflops)
    is_cdna = arch.startswith("gfx9")
    rates, registers = (int8, half, single), 512 if is_cdna else 256
    return Gpu(arch, wave, units, lds_kib * KIB, terabytes * 1e12, rates, registers, is_cdna)


GPUS = {
    gpu.arch: gpu
    for gpu in (
        _described("gfx90a", 64, 110, 64, 1.6, 191, 191, 48),  # One die of an MI250X
        _described("gfx942", 64, 304, 64, 5.3, 2615, 1307, 163),  # MI300X
        _described("gfx950", 64, 256, 160, 8.0, 5000, 2500, 157),  # MI355X
        _described("gfx1100", 32, 96, 64, 0.96, 123, 123, 61),  # Radeon RX 7900 XTX
        _described("gfx1201", 32, 64, 64, 0.64, 383, 191, 48),  # Radeon AI PRO R9700
        _described("sm90", 32, 132, 227, 3.35, 1979, 989, 67),  # NVIDIA H100
    )
}
DEFAULT_GPU = GPUS["gfx942"]
"""The interpreter runs the tiles that this GPU would get."""


def gpu_named(arch: str) -> Gpu:
    if arch.lower() not in GPUS:
        raise GraphoptError(f"unknown architecture {quote(arch)}; choose from {', '.join(GPUS)}")
    return GPUS[arch.lower()]
