"""Builds a bundle ahead of time: lowers a model, and compiles each kernel for each GPU."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt import progress
from graphopt.errors import GraphoptError, UnsupportedError, cause, printable
from graphopt.files import PathLike, atomic_write
from graphopt.ir.saving import write_scratch
from graphopt.lowering.access import typical
from graphopt.lowering.listing import loop_listing, plan_as_data
from graphopt.lowering.plan import Plan
from graphopt.lowering.planner import planner_for
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.rocm.gpus import gpu_named
from graphopt.rocm.toolchain import (
    assembly_of,
    code_object,
    compile_kernel,
    fits,
    require_triton,
    resources_of,
)
from graphopt.runtime.bundle import write_bundle
from graphopt.runtime.program import announce_fallbacks
from graphopt.version import __version__


def build_bundle(
    model: ir.Model, archs: Sequence[str], output: PathLike, dump: Path | None = None
) -> dict[str, Any]:
    """Rewrites `model`. Returns what the manifest says of each architecture."""
    gpus = list(dict.fromkeys(map(gpu_named, archs)))
    if not gpus:
        raise GraphoptError("no architecture is given")
    require_triton()
    import triton

    # A Loop has kernels and an LSTM has none. The ONNX Runtime backend fuses it as it loads.
    optimize_in_place(model, Options(skip=frozenset({"fuse_recurrence"})))
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        # The stored graph is plain ONNX, so that any backend can run it.
        write_scratch(model, Path(folder))
        members: dict[str, bytes | Path] = {f.name: f for f in sorted(Path(folder).iterdir())}
        planner = planner_for(model, fallback=True)
        plans = [planner.plan(gpu, fits) for gpu in gpus]
        fallbacks = announce_fallbacks(plans[0])
        listings = {"loops.txt": loop_listing(planner)}
        targets = {
            plan.gpu.arch: _build_target(plan, members, listings) | {"fallbacks": fallbacks}
            for plan in plans
        }
        manifest = {"graphopt": __version__, "triton": triton.__version__, "targets": targets}
        if dump is not None:
            _write_listings(dump, listings)
        write_bundle(output, manifest, members)
    return targets


def _build_target(
    plan: Plan, members: dict[str, bytes | Path], listings: dict[str, str]
) -> dict[str, Any]:
    arch, kernels = plan.gpu.arch, {}
    launches = Counter(x.kernel.name for task in plan.tasks for x in task.pick(typical))
    listings[f"{arch}/plan.json"] = text = json.dumps(plan_as_data(plan), indent=1)
    members[f"{arch}/plan.json"] = text.encode()
    for done, (name, kernel) in enumerate(plan.kernels.items()):
        progress.report(f"compiling for {arch}", done, len(plan.kernels))
        compiled = compile_kernel(kernel, plan.gpu)
        resources = resources_of(compiled)
        if resources.lds_bytes > plan.gpu.lds_bytes:
            raise UnsupportedError(f"kernel {name} needs more LDS than {arch} has")
        suffix, code = code_object(compiled)
        members[f"{arch}/{name}.{suffix}"] = code
        listings[f"{arch}/{name}.py"] = f"@triton.jit\n{kernel.source}"
        listings[f"{arch}/{name}.s"] = assembly_of(compiled)
        kernels[name] = {"launches": launches[name], **asdict(resources)}
    return {"launches": launches.total(), "kernels": kernels}


def _write_listings(folder: Path, listings: dict[str, str]) -> None:
    for name, text in listings.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GraphoptError(f"cannot write {printable(str(folder))}: {cause(error)}") from None
        with atomic_write(folder / name) as file:
            file.write(text.encode())
