"""Optimizes, checks the result, and leaves out any rewrite that the check finds at fault."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt import progress
from graphopt.accuracy.compare import CheckResult
from graphopt.accuracy.reference import Reference
from graphopt.errors import MismatchError, UnsupportedError
from graphopt.files import PathLike
from graphopt.ir.nodes import op_of, walk
from graphopt.ir.saving import TEXT_FORMATS, staged, weight_bytes
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.passes.trace import Step, Trace

_MOST_FAULTS = 8
_log = logging.getLogger("graphopt")


@dataclass
class Optimized:
    model: ir.Model
    before: Counter[str]
    bytes_before: int
    trace: Trace
    check: CheckResult | None = None
    unchecked: str = ""
    """Why there is no check, if one was asked for."""
    left_out: list[Step] = field(default_factory=list)


def count_operators(model: ir.Model) -> Counter[str]:
    """Nodes by operator, nested ones and function bodies included, Constant left out."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    counts = Counter(op_of(node) for graph in graphs for node in walk(graph))
    del counts["Constant"]
    return counts


def optimize_verified(
    load: Callable[[], ir.Model],
    options: Options,
    *,
    check: bool,
    feed: Mapping[str, Any] | None = None,
    file: Path | None = None,
    output: PathLike | None = None,
) -> Optimized:
    """`load` gives a fresh copy of the original each time; `file` holds it for ONNX Runtime.

    The result is saved to `output` only once the very file has passed the check.
    """
    progress.report("reading")
    model = load()
    before = count_operators(model), weight_bytes(model)
    reference = Reference(model, file, feed) if check else None
    left_out: list[Step] = []
    try:
        while True:
            result = Optimized(model, *before, optimize_in_place(model, options), left_out=left_out)
            if _deliver(result, reference, output):
                return result
            assert reference is not None
            guilty = _first_fault(load, options, reference, result)
            _log.warning(
                "rule %s at %s changed the results, and is left out (%s)",
                guilty.rule, guilty.node, result.check,
            )  # fmt: skip
            # A rule that is wrong twice is likely to be wrong throughout.
            if any(step.rule == guilty.rule for step in left_out):
                options = replace(options, skip=options.skip | {guilty.rule})
            options = replace(options, skip_sites=options.skip_sites | {guilty.site})
            left_out.append(guilty)
            model = load()
    except Exception:
        if reference is not None:
            reference.wait()  # A thread inside ONNX Runtime would crash the exit.
        raise


def _deliver(result: Optimized, reference: Reference | None, output: PathLike | None) -> bool:
    if output is None:
        return _passes(result, reference, None)
    with staged(result.model, output) as files:
        binary = files.path.suffix not in TEXT_FORMATS
        if passed := _passes(result, reference, files.path if binary else None):
            files.commit()
        return passed


def _passes(result: Optimized, reference: Reference | None, file: Path | None) -> bool:
    if reference is None:
        return True
    progress.report("checking")
    try:
        reference.cases()
    except UnsupportedError as error:
        result.unchecked = str(error)
        return True
    result.check = reference.check_model(result.model, file)
    return result.check.ok


def _first_fault(
    load: Callable[[], ir.Model], options: Options, reference: Reference, result: Optimized
) -> Step:
    """Halve the fuel until one more rewrite turns a right model into a wrong one."""
    steps = result.trace.steps

    def is_right(fuel: int) -> bool:
        model = load()
        optimize_in_place(model, replace(options, fuel=fuel))
        progress.report("finding the rewrite that changed the results")
        return reference.check_model(model).ok

    if len(result.left_out) >= _MOST_FAULTS or not steps or not is_right(0):
        raise MismatchError(
            f"the result differs from the original, and was not kept: {result.check}"
        )
    right, wrong = 0, len(steps)
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (middle, wrong) if is_right(middle) else (right, middle)
    return steps[right]
