"""The GPUs to build for: those that are named, or else this machine's."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence

from graphopt.errors import GraphoptError
from graphopt.rocm.gpus import Gpu, gpu_like, gpu_named, unit_count
from graphopt.rocm.probe import is_buildable, require_buildable
from graphopt.rocm.topology import visible_devices

_log = logging.getLogger("graphopt")


def targets(names: Sequence[str] = ()) -> list[Gpu]:
    """Without names, GPU_ARCHS has them. Only "native" looks at the machine."""
    names = names or re.findall(r"[^;,\s]+", os.environ.get("GPU_ARCHS", "")) or ["native"]
    text = os.environ.get("CU_NUM", "").strip()
    units = None if text in ("", "0") else unit_count(text, "CU_NUM")
    found = []
    for name in names:
        found += _native(units) if name.lower() == "native" else [gpu_named(name, units)]
    for gpu in found:
        require_buildable(gpu)
    return list(dict.fromkeys(found))


def _native(units: int | None) -> list[Gpu]:
    """A CPU's own graphics, beside a card that Triton builds for, is no reason to fail."""
    gpus = [gpu_like(x.arch, units or x.compute_units) for x in visible_devices(os.environ)]
    if not gpus:
        raise GraphoptError(
            "no AMD GPU is visible; name the targets, as in --arch gfx942, or set GPU_ARCHS"
        )
    usable = [gpu for gpu in gpus if is_buildable(gpu.arch)] or gpus
    for arch in dict.fromkeys(gpu.arch for gpu in gpus if gpu not in usable):
        _log.warning("%s is left out, since this Triton cannot build kernels for it", arch)
    return usable
