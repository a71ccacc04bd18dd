"""Optimizes, checks the result, and leaves out any rewrite that the check finds at fault."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt import progress
from graphopt.accuracy.compare import Tolerance
from graphopt.accuracy.inputs import Wishes
from graphopt.accuracy.pipeline import guilty_rewrite
from graphopt.accuracy.reference import Reference
from graphopt.accuracy.results import CheckResult
from graphopt.errors import MismatchError, UnsupportedError, about
from graphopt.files import PathLike
from graphopt.ir.nodes import op_of, opset_of, walk
from graphopt.ir.saving import TEXT_FORMATS, staged, weight_bytes
from graphopt.parsers.source import Source
from graphopt.parsers.tensorflow.ends import Ends
from graphopt.passes.interface import Interface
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


def load_with(source: Source, interface: Interface) -> ir.Model:
    """A TensorFlow graph is cut before it is converted, since what is cut off may not convert."""
    if not source.tensorflow:
        return interface.apply(source.load())
    model = source.load(Ends(interface.inputs, interface.outputs, interface.input_shapes))
    return Interface(dims=interface.dims).apply(model)


def optimize_verified(
    source: Source,
    options: Options,
    interface: Interface,
    *,
    check: bool,
    feed: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
) -> Optimized:
    """The result is saved to `output` only once that very file has passed the check."""

    def load() -> ir.Model:
        return load_with(source, interface)

    progress.report("reading")
    with about(source.path):
        if output is not None:
            source.require_apart(output)
        model, reference = load(), None
        if check:
            file = None if interface else source.binary_file
            reference = Reference(load, model, Tolerance(coarse=options.fp16))
            reference.start(model, file, Wishes(feed or {}))
        return _optimize_until_right(model, load, options, reference, output)


def _optimize_until_right(
    model: ir.Model,
    load: Callable[[], ir.Model],
    options: Options,
    reference: Reference | None,
    output: PathLike | None,
) -> Optimized:
    """`load` gives a fresh copy of `model` for each further attempt."""
    before, original_opset = (count_operators(model), weight_bytes(model)), opset_of(model)
    left_out: list[Step] = []
    try:
        while True:
            result = Optimized(model, *before, optimize_in_place(model, options), left_out=left_out)
            if _deliver(result, reference, output):
                return result
            assert reference is not None
            if lower := _opset_that_loads(options, result, original_opset):
                options, model = replace(options, opset=lower), load()
                continue
            guilty = (
                None if len(left_out) >= _MOST_FAULTS else guilty_rewrite(load, options, reference)
            )
            if guilty is None:
                raise MismatchError(
                    f"the result differs from the original, and was not kept: {result.check}"
                )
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


def _opset_that_loads(options: Options, result: Optimized, original: int) -> int | None:
    """ONNX Runtime lacks the newer versions of some operators, such as the random ones."""
    missing = re.search(r"implementation for (\w+)\((\d+)\)", str(result.check))
    if missing is None or not original < int(missing[2]) <= (options.opset or 0):
        return None
    lower = int(missing[2]) - 1
    _log.warning(
        "ONNX Runtime cannot run %s in opset %d, so the result has opset %d; "
        "turn the check off to get opset %d all the same",
        missing[1], options.opset, lower, options.opset,
    )  # fmt: skip
    return lower
