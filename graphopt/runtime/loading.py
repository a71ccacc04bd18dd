"""Makes a Program of a bundle, with as little work as the machine allows."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from graphopt.errors import UnsupportedError, listing, printable, quote
from graphopt.lowering.planner import planner_for
from graphopt.rocm.driver import DriverError
from graphopt.rocm.gpus import DEFAULT_GPU, Gpu
from graphopt.rocm.tables import Table
from graphopt.runtime.bundle import Bundle, Target
from graphopt.runtime.compiling import (
    Settings,
    choose_launcher,
    kernel_program,
    make_program,
    plan_for,
)
from graphopt.runtime.gpu import GpuLauncher
from graphopt.runtime.program import Program

if TYPE_CHECKING:
    from graphopt.lowering.plan import Plan

_log = logging.getLogger("graphopt")


def open_program(bundle: Bundle, settings: Settings) -> Program:
    if settings.states not in (None, bundle.signature.states) or not settings.uses_kernels:
        return make_program(bundle.model(), settings)
    launcher = choose_launcher()
    if isinstance(launcher, GpuLauncher):
        plan = _launchable_plan(bundle, launcher)
    else:
        plan = _interpretable_plan(bundle)
    if isinstance(plan, str):
        _log.warning("the bundle's kernels are compiled again: %s", plan)
        plan = plan_for(bundle.model(), launcher, settings)
    if not settings.fallback and plan.fallbacks:
        refused = dict.fromkeys(pair for step in plan.fallbacks for pair in step.reasons)
        described = [f"{quote(op)} ({printable(reason)})" for op, reason in refused]
        raise UnsupportedError(f"fallback is off, and there is no kernel for {listing(described)}")
    return kernel_program(bundle.signature, plan, launcher, settings)


def _nearest(bundle: Bundle, gpu: Gpu) -> Target:
    def distance(target: Target) -> tuple[bool, int]:
        return target.gpu.arch != gpu.arch, abs(target.gpu.compute_units - gpu.compute_units)

    return min(bundle.targets, key=distance)


def _launchable_plan(bundle: Bundle, launcher: GpuLauncher) -> Plan | str:
    """The stored plan, with its code on the GPU; or else why that cannot be."""
    import triton

    gpu, target = launcher.gpu, _nearest(bundle, launcher.gpu)
    if target.gpu.arch != gpu.arch:
        built = listing([printable(x.folder) for x in bundle.targets])
        return f"it was built for {built}, and this GPU is {gpu.arch}"
    if bundle.triton != triton.__version__:
        return f"it was built with Triton {quote(bundle.triton)}, and this is {triton.__version__}"
    kernels = bundle.kernels(target)
    try:
        launcher.adopt(kernels, bundle.code_objects(target))
    except DriverError as error:
        return str(error)
    if target.gpu.compute_units != gpu.compute_units:
        _log.warning(
            "the bundle is tuned for %d compute units, and this GPU has %d; --arch %s suits it",
            *(target.gpu.compute_units, gpu.compute_units, f"{gpu.arch}:{gpu.compute_units}"),
        )
    return bundle.plan(target, kernels)


def _interpretable_plan(bundle: Bundle) -> Plan | str:
    """The stored plan, with source for its kernels. A kernel's name is a hash of its source."""
    target = _nearest(bundle, DEFAULT_GPU)
    refused, rows = bundle.choices(target)
    planner = planner_for(bundle.model(), fallback=True)
    kernels = planner.plan(target.gpu, lambda x, _: x.name not in refused, Table(rows)).kernels
    if not kernels.keys() >= bundle.kernels(target).keys():
        return "this version of graphopt generates other ones"
    return bundle.plan(target, kernels)
