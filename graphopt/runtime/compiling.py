"""Makes a Program of a model, for the backend that is asked for."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphopt.errors import GraphoptError, printable, quote
from graphopt.ir.nodes import opset_of
from graphopt.ir.ort import newest_opset
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.rocm.tables import Table
from graphopt.runtime.bounds import Bounds, require_mode
from graphopt.runtime.fallback import WholeModelRunner
from graphopt.runtime.feeds import Signature, signature_of
from graphopt.runtime.launchers.base import Launcher
from graphopt.runtime.launchers.choice import choose_launcher, has_gpu, usable_gpu
from graphopt.runtime.program import Program, assemble

if TYPE_CHECKING:
    from graphopt.lowering.plan import Plan
    from graphopt.lowering.planner import Planner

_log = logging.getLogger("graphopt")


@dataclass(frozen=True)
class Settings:
    backend: str = "triton"
    fallback: bool = True
    tuned: Callable[[], Table] = Table
    """Called only if kernels are made."""
    bounds: Bounds = "fatal"
    states: Mapping[str, str] | None = None
    """None goes by the names."""

    def __post_init__(self) -> None:
        require_mode(self.bounds)
        if self.backend not in ("auto", "triton", "onnxruntime"):
            choices = "choose auto, triton or onnxruntime"
            raise GraphoptError(f"unknown backend {quote(self.backend)}; {choices}")

    @property
    def uses_kernels(self) -> bool:
        return self.backend == "triton" or (self.backend == "auto" and has_gpu())

    def launcher(self) -> Launcher | None:
        """What runs the kernels, or None if ONNX Runtime runs the whole model."""
        if not self.uses_kernels:
            return None
        return choose_launcher() if self.backend == "triton" else usable_gpu()


def make_program(model: ir.Model, settings: Settings) -> Program:
    """Rewrites `model`."""
    return program_on(settings.launcher(), model, settings)


def program_on(launcher: Launcher | None, model: ir.Model, settings: Settings) -> Program:
    """Rewrites `model`."""
    signature = signature_of(model, settings.states)
    if launcher is not None:
        return kernel_program(signature, plan_for(model, launcher, settings), launcher, settings)
    opset = newest_opset() if opset_of(model) > newest_opset() else None
    optimize_in_place(model, Options(target="onnxruntime", opset=opset))
    return assemble(signature, WholeModelRunner(model), "onnxruntime", "cpu", {})


def kernel_program(
    signature: Signature, plan: Plan, launcher: Launcher, settings: Settings
) -> Program:
    from graphopt.runtime.executor import Executor

    executor = Executor(plan, launcher, settings.bounds)
    return assemble(signature, executor, "triton", launcher.name, announce_fallbacks(plan))


def plan_for(model: ir.Model, launcher: Launcher, settings: Settings) -> Plan:
    """Rewrites `model`."""
    from graphopt.lowering.planner import planner_for

    planner = planner_for(model, fallback=settings.fallback, states=settings.states)
    return plan_with(planner, launcher, settings)


def plan_with(planner: Planner, launcher: Launcher, settings: Settings) -> Plan:
    return planner.plan(launcher.gpu, launcher.fits, settings.tuned())


def announce_fallbacks(plan: Plan) -> dict[str, int]:
    reasons = plan.fallback_reasons
    for (op, reason), count in reasons.items():
        nodes = f"{count} {quote(op)} node{'s run' if count > 1 else ' runs'}"
        _log.warning("%s in ONNX Runtime: %s", nodes, printable(reason))
    return dict(Counter(op for op, _ in reasons.elements()))
