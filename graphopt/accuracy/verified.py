"""Optimizes, checks the result, and leaves out any rewrite that the check finds at fault."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from graphopt import progress
from graphopt.accuracy.compare import USUAL, Tolerance
from graphopt.accuracy.inputs import Wishes
from graphopt.accuracy.pipeline import guilty_rewrite
from graphopt.accuracy.reference import Reference
from graphopt.accuracy.results import CheckResult
from graphopt.errors import MismatchError, UnsupportedError, about
from graphopt.files import PathLike
from graphopt.ir.census import Census, census_of
from graphopt.ir.nodes import opset_of
from graphopt.ir.saving import TEXT_FORMATS, staged
from graphopt.parsers.source import Source
from graphopt.parsers.tensorflow.ends import Ends
from graphopt.passes.catalog import catalog
from graphopt.passes.interface import Interface
from graphopt.passes.options import Options
from graphopt.passes.pipeline import optimize_in_place
from graphopt.passes.rule import Exactness
from graphopt.passes.trace import Step, Trace

_MOST_FAULTS = 8
_log = logging.getLogger("graphopt")


@dataclass(frozen=True)
class Job:
    source: Source
    options: Options = field(default_factory=Options)
    interface: Interface = field(default_factory=Interface)
    check: bool = True
    wishes: Wishes = field(default_factory=Wishes)
    tolerance: Tolerance = USUAL
    output: PathLike | None = None
    inline_limit: int | None = None
    """More bytes of weights than this go to a file of their own."""
    sketches: bool = False

    def load(self) -> ir.Model:
        return load_with(self.source, self.interface)


@dataclass
class Optimized:
    model: ir.Model
    before: Census
    trace: Trace
    check: CheckResult | None = None
    unchecked: str = ""
    """Why there is no check, if one was asked for."""
    left_out: list[Step] = field(default_factory=list)

    def warn_if_unchecked(self) -> None:
        if self.unchecked:
            _log.warning("the result is unchecked: %s", self.unchecked)


def load_with(source: Source, interface: Interface) -> ir.Model:
    """A TensorFlow graph is cut before it is converted, since what is cut off may not convert."""
    with about(source.path):
        if not source.tensorflow:
            return interface.apply(source.load())
        model = source.load(Ends(interface.inputs, interface.outputs, interface.input_shapes))
        return replace(interface, inputs=(), outputs=(), input_shapes={}).apply(model)


def optimize_verified(job: Job) -> Optimized:
    """The result is saved only once that very file has passed the check."""
    progress.report("reading")
    with about(job.source.path):
        if job.output is not None:
            job.source.require_apart(job.output)
        model, reference = job.load(), None
        if job.check:
            file = None if job.interface else job.source.binary_file
            reference = Reference(job.load, model, replace(job.tolerance, coarse=job.options.fp16))
            reference.start(model, file, job.wishes)
        return _optimize_until_right(job, model, reference)


def _optimize_until_right(job: Job, model: ir.Model, reference: Reference | None) -> Optimized:
    load, options = job.load, job.options
    before, original_opset = census_of(model), opset_of(model)
    left_out: list[Step] = []
    try:
        while True:
            trace = optimize_in_place(model, options, Trace(sketches={} if job.sketches else None))
            result = Optimized(model, before, trace, left_out=left_out)
            if _deliver(job, result, reference):
                return result
            assert reference is not None
            if lower := _opset_that_loads(options, result, original_opset):
                options, model = replace(options, opset=lower), load()
                continue
            if reference.amplifies_rounding and (rounding := _rounding_rules(options)):
                _log.warning(
                    "rules that reorder float arithmetic are left out, which turning the check off "
                    "would keep (%s)", result.check,
                )  # fmt: skip
                options, model = replace(options, skip=options.skip | rounding), load()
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


def _rounding_rules(options: Options) -> set[str]:
    """Those still on. Folding stays, since it seldom rounds otherwise than the runtime does."""
    found = {entry.name for entry in catalog() if entry.exactness == Exactness.ROUNDING.value}
    return found - options.skip - {"fold_constants", "addn_to_reduce_sum"}


def _deliver(job: Job, result: Optimized, reference: Reference | None) -> bool:
    if job.output is None:
        return _passes(result, reference, None)
    with staged(result.model, job.output, job.inline_limit) as files:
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
