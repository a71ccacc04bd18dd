"""The AMD GPUs that Linux's driver lists. No ROCm library is loaded to ask."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

_NODES = "sys/class/kfd/kfd/topology/nodes"


class Device(NamedTuple):
    arch: str
    compute_units: int


def amd_devices(root: Path = Path("/")) -> list[Device]:
    devices = []
    for node in sorted((root / _NODES).glob("*"), key=lambda x: (len(x.name), x.name)):
        try:
            text = (node / "properties").read_text("ascii", "replace")
        except OSError:  # A container is denied the GPUs that it was not given.
            continue
        figures = {key: int(value) for key, value in re.findall(r"(?m)^(\w+) (\d+)$", text)}
        version, simds = figures.get("gfx_target_version"), figures.get("simd_count")
        if version and simds:  # A CPU is a node too.
            arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            devices.append(Device(arch, simds // (figures.get("simd_per_cu") or 4)))
    return devices
