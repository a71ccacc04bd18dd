"""A model that is ready to run."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from graphopt.errors import GraphoptError, printable, quote
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.tables import Table
from graphopt.rocm.toolchain import Kernel, fits, require_triton
from graphopt.runtime.fallback import WholeModelRunner
from graphopt.runtime.feeds import Signature, signature_of
from graphopt.runtime.gpu import GpuLauncher, has_gpu
from graphopt.runtime.launcher import Launcher
from graphopt.runtime.tensors import is_torch, to_numpy, to_torch

if TYPE_CHECKING:
    from graphopt.lowering.plan import Plan

_log = logging.getLogger("graphopt")


class Program:
    """What `graphopt.compile` returns. One Program serves every value of the dynamic sizes."""

    backend: str
    """"triton" or "onnxruntime"."""
    device: str
    """A GPU architecture, "interpreter" or "cpu"."""
    fallbacks: dict[str, int]
    """How many nodes of each operator have no kernel, and run in ONNX Runtime."""
    _signature: Signature
    _execute: Callable[[Mapping[str, Any]], dict[str, Any]]

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in graph order: torch tensors if any input is one, else NumPy's."""
        outputs = self._execute(self._signature.validate(feed))
        given = next(filter(is_torch, feed.values()), None)
        if given is None:
            return {name: to_numpy(value) for name, value in outputs.items()}
        return {name: to_torch(value, given.device) for name, value in outputs.items()}


def uses_kernels(backend: str) -> bool:
    if backend not in ("auto", "triton", "onnxruntime"):
        raise GraphoptError(f"unknown backend {quote(backend)}; choose auto, triton or onnxruntime")
    return backend == "triton" or (backend == "auto" and has_gpu())


def make_program(
    model: ir.Model, backend: str, *, fallback: bool, tuned: Callable[[], Table] = Table
) -> Program:
    """Rewrites `model`."""
    signature = signature_of(model)
    if uses_kernels(backend):
        require_triton()
        launcher = choose_launcher()
        plan = plan_for(model, launcher, fallback=fallback, tuned=tuned())
        return kernel_program(signature, plan, launcher)
    optimize_in_place(model, Options(target="onnxruntime"))
    program = Program()
    program.backend, program.device, program.fallbacks = "onnxruntime", "cpu", {}
    program._signature, program._execute = signature, WholeModelRunner(model).run
    return program


def kernel_program(signature: Signature, plan: Plan, launcher: Launcher) -> Program:
    from graphopt.runtime.executor import Executor

    program = Program()
    program.backend, program.device = "triton", launcher.name
    program.fallbacks = announce_fallbacks(plan)
    program._signature, program._execute = signature, Executor(plan, launcher).run
    return program


def plan_for(model: ir.Model, launcher: Launcher, *, fallback: bool, tuned: Table) -> Plan:
    """Rewrites `model`. The interpreter compiles nothing, so it only estimates what fits."""
    from graphopt.lowering.planner import planner_for

    verdict = _fits_when_promised if isinstance(launcher, GpuLauncher) else None
    return planner_for(model, fallback=fallback).plan(launcher.gpu, verdict, tuned)


def _fits_when_promised(kernel: Kernel, gpu: Gpu) -> bool:
    """A general kernel is seldom needed, so it is not compiled until it is."""
    return not kernel.promises or fits(kernel, gpu)


def announce_fallbacks(plan: Plan) -> dict[str, int]:
    reasons = Counter(pair for step in plan.fallbacks for pair in step.reasons)
    for (op, reason), count in reasons.items():
        nodes = f"{count} {quote(op)} node{'s run' if count > 1 else ' runs'}"
        _log.warning("%s in ONNX Runtime: %s", nodes, printable(reason))
    return dict(Counter(op for op, _ in reasons.elements()))


def choose_launcher() -> Launcher:
    if has_gpu():
        return GpuLauncher()
    from graphopt.runtime.interpreter import Interpreter

    _log.warning("there is no GPU, so kernels run in Triton's interpreter, which is slow")
    return Interpreter()
