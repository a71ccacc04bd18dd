"""The original model's results in ONNX Runtime, against which anything else is held."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.accuracy.compare import CheckResult, OutputError, compare, worst
from graphopt.accuracy.inputs import Feed, InputPlan
from graphopt.errors import GraphoptError, UnsupportedError, cause
from graphopt.ir.extras import copy_model
from graphopt.ir.nodes import is_random, op_of, walk
from graphopt.ir.ort import Session, open_session, run_session
from graphopt.ir.saving import write_scratch
from graphopt.runtime.feeds import signature_of

Runner = Callable[[Feed], Mapping[str, Any]]
Cases = list[tuple[Feed, dict[str, Any]]]
LONGEST_RUN_SECONDS = 300
_SEED = 1234


class Reference:
    """Starts running the original at once, on another thread, and then lets go of `model`."""

    def __init__(
        self,
        model: ir.Model,
        file: Path | None = None,
        feed: Mapping[str, Any] | None = None,
        *,
        coarse: bool = False,
    ) -> None:
        """`file`, if given, holds `model` in a form that ONNX Runtime reads.

        `coarse` allows for a result that computes in fewer bits.
        """
        self._names = [value.name or "" for value in model.graph.outputs]
        self._coarse = coarse or any("Quantize" in node.op_type for node in _all_nodes(model))
        self._cases: Future[Cases] = Future()
        source: InputPlan | Feed
        try:
            source = InputPlan(model) if feed is None else signature_of(model).numpy_feed(feed)
        except UnsupportedError as error:
            self._cases.set_exception(error)
            return
        scratch, draws = ExitStack(), any(map(is_random, _all_nodes(model)))
        path = scratch.enter_context(_runnable(model, file))

        def work() -> None:
            try:
                with scratch:
                    self._cases.set_result(_run_original(path, source, draws))
            except BaseException as error:
                self._cases.set_exception(error)

        threading.Thread(target=work, daemon=True).start()

    def cases(self) -> Cases:
        """Raises UnsupportedError, with the reason, if the original cannot be run."""
        return self._cases.result()

    def wait(self) -> None:
        self._cases.exception()

    def check_model(self, model: ir.Model, file: Path | None = None) -> CheckResult:
        with _runnable(model, file) as path:
            try:
                session = open_session(path)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                return self._failure(f"ONNX Runtime cannot load the model: {cause(error)}")
            return self.check_runner(lambda feed: _run(session, feed))

    def check_runner(self, run: Runner) -> CheckResult:
        errors: dict[str, list[OutputError]] = {name: [] for name in self._names}
        for feed, wanted in self.cases():
            try:
                results = run(feed)
            except Exception as error:
                return self._failure(f"the run fails: {cause(error)}")
            for name, want in wanted.items():
                errors[name].append(
                    compare(name, results[name], want, coarse=self._coarse)
                    if name in results
                    else OutputError(name, False, problem="it is missing")
                )
        return CheckResult(tuple(map(worst, errors.values())), len(self.cases()))

    def _failure(self, problem: str) -> CheckResult:
        self.cases()
        return CheckResult(tuple(OutputError(n, False, problem=problem) for n in self._names), 0)


def _run_original(path: Path, source: InputPlan | Feed, draws: bool) -> Cases:
    try:
        session = open_session(path)
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime cannot load the original: {cause(error)}") from None
    if not isinstance(source, InputPlan):
        try:
            return [(source, _run(session, source))]
        except Exception as error:
            raise GraphoptError(f"the original fails on the given feed: {cause(error)}") from None
    cases: Cases = []
    complaint, failed = "its inputs are too large to make up", False
    for run in (0, 1):
        for attempt, feed in enumerate(source.attempts(run)):
            try:
                cases.append((feed, _run(session, feed)))
                break
            except TimeoutError as error:
                raise UnsupportedError(f"the original {error}") from None
            except Exception as error:
                failed = True
                if not attempt:
                    complaint = f"the original fails on made-up inputs: {cause(error)}"
    if not cases:
        raise UnsupportedError(complaint)
    if failed and draws:  # A run that failed has drawn random numbers that no other model will.
        session = open_session(path)
        return [(feed, _run(session, feed)) for feed, _ in cases]
    return cases


def _run(session: Session, feed: Feed) -> dict[str, Any]:
    import onnxruntime as ort

    options = ort.RunOptions()
    timer = threading.Timer(LONGEST_RUN_SECONDS, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()
    try:
        return run_session(session, feed, options)
    except Exception:
        if options.terminate:
            raise TimeoutError(f"runs for more than {LONGEST_RUN_SECONDS} seconds") from None
        raise
    finally:
        timer.cancel()


@contextmanager
def _runnable(model: ir.Model, file: Path | None) -> Iterator[Path]:
    """A file of the model in which every random node has a seed.

    They all get the same one, so that it does not matter which nodes a rewrite kept or renamed.
    """
    if any(map(_is_unseeded, _all_nodes(model))):
        model, file = copy_model(model), None
        for node in filter(_is_unseeded, _all_nodes(model)):
            make = ir.AttrInt64 if op_of(node) == "Dropout" else ir.AttrFloat32
            node.attributes.add(make("seed", _SEED))
    if file is not None:
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        yield write_scratch(model, Path(folder))


def _is_unseeded(node: ir.Node) -> bool:
    return is_random(node) and "seed" not in node.attributes


def _all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from walk(graph)
