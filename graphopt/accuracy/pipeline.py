"""Names the rewrite or the kernel of our own that makes a result wrong."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from graphopt import progress
from graphopt.accuracy.backends import Feed, seeded
from graphopt.accuracy.compare import distance
from graphopt.accuracy.divergence import Error, Step, error_of, leaps
from graphopt.accuracy.nodes import Values, all_values
from graphopt.accuracy.reference import PLAIN, Reference
from graphopt.accuracy.results import Culprit
from graphopt.errors import UnsupportedError
from graphopt.ir.extras import copy_model
from graphopt.lowering.plan import Task
from graphopt.passes import trace
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.passes.standard import with_standard_operators
from graphopt.runtime.compiling import Settings, plan_with
from graphopt.runtime.launchers.choice import choose_launcher
from graphopt.runtime.tensors import to_numpy


def guilty_rewrite(
    load: Callable[[], ir.Model], options: Options, reference: Reference
) -> trace.Step | None:
    """Halves the fuel until one more rewrite turns a right model into a wrong one."""
    steps = optimize_in_place(load(), options).steps

    def is_wrong(fuel: int) -> bool:
        progress.report("finding the rewrite that changed the results")
        optimize_in_place(model := load(), replace(options, fuel=fuel))
        return not reference.check_model(with_standard_operators(model)).ok

    if not is_wrong(len(steps)) or is_wrong(0):
        return None
    return steps[bisect_left(range(1, len(steps)), True, key=is_wrong)]


def accused_rewrite(step: trace.Step) -> Culprit:
    return Culprit("rewrite", step.rule, (step.node,), "the results agree until it is made")


def guilty_kernel(
    model: ir.Model, wanted: Values, feed: Feed, failing: Collection[str], settings: Settings
) -> tuple[Culprit, str] | None:
    """Holds what each kernel stores against ONNX Runtime's run of the very graph that it lowers."""
    from graphopt.lowering.planner import planner_for
    from graphopt.runtime.executor import Executor

    model, launcher = copy_model(seeded(model)), choose_launcher()
    planner = planner_for(model, fallback=True, states={})
    with suppress(UnsupportedError):  # Then only the original's values are there to compare with.
        wanted = all_values(with_standard_operators(model), PLAIN, feed)
    plan, names = plan_with(planner, launcher, settings), planner.graph.names
    errors: dict[Hashable, Error] = {}
    kernels: dict[int, str] = {}

    def observe(step: Any, launched: str, values: Mapping[int, Any]) -> None:
        kernels[id(step)] = launched
        for number in step.writes:
            if (want := wanted.get(names.get(number, ""))) is not None:
                errors[number] = error_of(distance(got := to_numpy(values[number]), want), got)

    Executor(plan, launcher).observe(feed, observe)
    steps = [Step(step, step.reads, step.writes) for step in plan.steps]
    found = leaps(steps, errors, [plan.outputs[name] for name in failing])
    if not found:
        return None
    leap = next((x for x in found if x.after > 1e-4), found[0])
    written = {n for step in (*leap.unseen, leap.subject) for n in step.writes}
    nests = [nest for nest in planner.nests if nest.writes & written]
    computing = (x for nest in nests for x in nest.fused if x.id not in planner.graph.given)
    nodes = tuple(dict.fromkeys(tensor.origin for tensor in computing))
    name = kernels[id(leap.subject)] if isinstance(leap.subject, Task) else "on the host"
    return Culprit("kernel", name, nodes, str(leap)), names[leap.value]  # type: ignore[index]
