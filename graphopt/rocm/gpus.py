"""One description for each GPU architecture. Tiling reads nothing else about the hardware."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from graphopt.errors import GraphoptError, quote, suggestion
from graphopt.rocm.topology import amd_devices

KIB = 1024
Float8 = Literal["fnuz", "ocp"] | None
_MOST_UNITS = 4096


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
    float8: Float8 = None
    """The kind of E4M3 that its matrix instructions multiply and sum in float32."""

    @property
    def backend(self) -> str:
        return "cuda" if self.arch.startswith("sm") else "hip"

    @property
    def name(self) -> str:
        """Tells apart the products of one architecture."""
        is_usual = self.arch in GPUS and GPUS[self.arch].compute_units == self.compute_units
        return self.arch if is_usual else f"{self.arch}-{self.compute_units}cu"

    def peak_flops(self, operand_bytes: int) -> float:
        return self.compute_units * self.unit_flops[operand_bytes.bit_length() - 1]


def _described(
    arch: str, wave: int, units: int, lds_kib: int, float8: Float8, terabytes: float, *tera: float
) -> Gpu:
    int8, half, single = (peak * 1e12 / units for peak in tera)
    is_cdna = arch.startswith("gfx9")
    rates, registers = (int8, half, single), 512 if is_cdna else 256
    return Gpu(
        arch, wave, units, lds_kib * KIB, terabytes * 1e12, rates, registers, is_cdna, float8
    )


GPUS = {
    gpu.arch: gpu
    for gpu in (
        _described("gfx90a", 64, 110, 64, None, 1.6, 191, 191, 48),  # One die of an MI250X
        _described("gfx942", 64, 304, 64, "fnuz", 5.3, 2615, 1307, 163),  # MI300X
        _described("gfx950", 64, 256, 160, "ocp", 8.0, 5000, 2500, 157),  # MI355X
        _described("gfx1100", 32, 96, 64, None, 0.96, 123, 123, 61),  # Radeon RX 7900 XTX
        _described("gfx1201", 32, 64, 64, "ocp", 0.64, 383, 191, 48),  # Radeon AI PRO R9700
        _described("sm90", 32, 132, 227, None, 3.35, 1979, 989, 67),  # NVIDIA H100
    )
}
PRODUCTS = {
    "mi210": ("gfx90a", 104),
    "mi250": ("gfx90a", 104),
    "mi250x": ("gfx90a", 110),
    "mi300a": ("gfx942", 228),
    "mi300x": ("gfx942", 304),
    "mi308x": ("gfx942", 80),
    "mi325x": ("gfx942", 304),
    "mi350x": ("gfx950", 256),
    "mi355x": ("gfx950", 256),
    "rx7900xt": ("gfx1100", 84),
    "rx7900xtx": ("gfx1100", 96),
    "w7900": ("gfx1100", 96),
    "r9700": ("gfx1201", 64),
    "rx9070": ("gfx1201", 56),
    "rx9070xt": ("gfx1201", 64),
    "h100": ("sm90", 132),
}
DEFAULT_GPU = GPUS["gfx942"]
"""The interpreter runs the tiles that this GPU would get."""


def gpu_like(arch: str, units: int) -> Gpu:
    """Any GPU. One that has no description borrows that of a cautious relative."""
    relative = "sm90" if arch.startswith("sm") else "gfx90a" if arch[:4] == "gfx9" else "gfx1100"
    return replace(GPUS.get(arch, GPUS[relative]), arch=arch, compute_units=units)


def gpu_named(text: str, units: int | None = None) -> Gpu:
    """An architecture or a product. A count of compute units after it overrules `units`."""
    plain = re.sub(r":(sramecc|xnack)[+-]", "", text.strip().lower())
    name, count = re.fullmatch(r"(.*?)(?:(?::|-(?=\d+cu$))([^:]*?)(?:cu)?)?", plain, re.S).groups()  # type: ignore[union-attr]
    name = re.sub(r"[ _-]", "", name)
    if name not in GPUS and name not in PRODUCTS:
        choices = [*GPUS, *PRODUCTS]
        hint = suggestion(name, choices)
        raise GraphoptError(
            f"unknown architecture {quote(text)}; choose from {', '.join(choices)}{hint}"
        )
    arch, usual = PRODUCTS.get(name) or (name, GPUS[name].compute_units)
    return gpu_like(arch, (units or usual) if count is None else _unit_count(count, quote(text)))


def targets(names: Sequence[str] = ()) -> list[Gpu]:
    """Those that are named, or else those of GPU_ARCHS. Only "native" looks at the machine."""
    names = names or re.findall(r"[^;,\s]+", os.environ.get("GPU_ARCHS", "")) or ["native"]
    text = os.environ.get("CU_NUM", "").strip()
    units = None if text in ("", "0") else _unit_count(text, "CU_NUM")
    found = []
    for name in names:
        if name.lower() != "native":
            found.append(gpu_named(name, units))
        elif devices := amd_devices():
            found += [gpu_like(arch, units or count) for arch, count in devices]
        else:
            raise GraphoptError(
                "there is no AMD GPU; name the targets, as in --arch gfx942, or set GPU_ARCHS"
            )
    return list(dict.fromkeys(found))


def _unit_count(text: str, where: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", text) or not 0 < int(text) <= _MOST_UNITS:
        raise GraphoptError(f"{where}: {quote(text)} is not a count of compute units")
    return int(text)
