"""The AMD GPUs that Linux's driver lists, and those that HIP would show. No library is loaded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_NODES = "sys/class/kfd/kfd/topology/nodes"


class Device(NamedTuple):
    arch: str
    compute_units: int


class _Node(NamedTuple):
    device: Device
    uuid: str


def amd_devices(root: Path = Path("/")) -> list[Device]:
    return [node.device for node in _nodes(root)]


def visible_devices(environment: Mapping[str, str], root: Path = Path("/")) -> list[Device]:
    """ROCm's runtime applies its variable first, and HIP then numbers what is left for its own."""
    nodes = _nodes(root)
    if (chosen := environment.get("ROCR_VISIBLE_DEVICES")) is not None:
        nodes = _selected(nodes, chosen, repeats=False)
    if chosen := environment.get("HIP_VISIBLE_DEVICES") or environment.get("CUDA_VISIBLE_DEVICES"):
        nodes = _selected(nodes, chosen, repeats=True)
    # Owners of a Radeon that ROCm does not list make it pass for one that it does.
    if passes_for := re.fullmatch(
        r"(\d+)\.(\d+)\.(\d+)", environment.get("HSA_OVERRIDE_GFX_VERSION", "").strip()
    ):
        return [x.device._replace(arch=_arch(*map(int, passes_for.groups()))) for x in nodes]
    return [node.device for node in nodes]


def _selected(nodes: list[_Node], text: str, *, repeats: bool) -> list[_Node]:
    """Each item is an index or the beginning of a UUID. The list ends at the first bad one."""
    places: list[int] = []
    for item in (item.strip().upper() for item in text.split(",")):
        found = [
            place
            for place, node in enumerate(nodes)
            if item == str(place) or (len(item) > len("GPU-") and node.uuid.startswith(item))
        ]
        if len(found) != 1 or (found[0] in places and not repeats):
            break
        places += found
    return [nodes[place] for place in dict.fromkeys(places)]


def _nodes(root: Path) -> list[_Node]:
    nodes = []
    for folder in sorted((root / _NODES).glob("*"), key=lambda x: (len(x.name), x.name)):
        try:
            text = (folder / "properties").read_text("ascii", "replace")
        except OSError:  # A container is denied the GPUs that it was not given.
            continue
        figures = {key: int(value) for key, value in re.findall(r"(?m)^(\w+) (\d+)$", text)}
        version, simds = figures.get("gfx_target_version"), figures.get("simd_count")
        if version and simds:  # A CPU is a node too.
            arch = _arch(version // 10000, version // 100 % 100, version % 100)
            device = Device(arch, simds // (figures.get("simd_per_cu") or 4))
            nodes.append(_Node(device, f"GPU-{figures.get('unique_id', 0):016X}"))
    return nodes


def _arch(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"
