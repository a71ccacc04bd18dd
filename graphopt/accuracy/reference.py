"""The results against which anything else is held, and the inputs that they come from."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.accuracy import precision
from graphopt.accuracy.backends.runners import Backend, Runner, onnx_runtime
from graphopt.accuracy.compare import Tolerance, compare, distance, why_vacuous
from graphopt.accuracy.inputs.cases import Case
from graphopt.accuracy.inputs.generated import InputPlan, InputSpec
from graphopt.accuracy.results import CheckResult, OutputError, worst
from graphopt.errors import GraphoptError, UnsupportedError, cause
from graphopt.ir.nodes import all_nodes, is_random, reads, subgraphs, walk

PLAIN = onnx_runtime()
_SURELY_ROUNDING = 2e-5
_TIMES_THE_NOISE = 10


class Reference:
    def __init__(self, load: Callable[[], ir.Model], model: ir.Model, tolerance: Tolerance) -> None:
        """`model` is not kept. If it is needed again, `load` gives it."""
        coarse = tolerance.coarse or precision.is_coarse(model)
        self.load, self.tolerance = load, replace(tolerance, coarse=coarse)
        self.backend: Backend | None = None
        """It is None if the results are stored ones."""
        self.failure: Case | None = None
        """This is the smallest case that failed in the last check."""
        self.got: list[Mapping[str, Any]] = []
        """These are the results of the last check, if it failed."""
        self.amplifies_rounding = False
        """This says whether an output has failed by no more than the model's own noise."""
        self._names = [value.name or "" for value in model.graph.outputs]
        self._random = _random_outputs(model)
        self._cases: Future[list[Case]] = Future()

    def keep(self, cases: list[Case]) -> Reference:
        self._cases.set_result(cases)
        return self

    def start(
        self, model: ir.Model, file: Path | None, input_spec: InputSpec, backend: Backend = PLAIN
    ) -> Reference:
        """Runs `model` on another thread. From now on it may be changed."""
        self.backend = backend
        try:
            plan, runners = InputPlan(model, input_spec), [backend.open(model, file)]
        except UnsupportedError as error:
            self._cases.set_exception(error)
            return self

        def work() -> None:
            try:
                cases = _run_original(runners.pop(), plan, draws=bool(self._random))
            except BaseException as error:
                self._cases.set_exception(error.with_traceback(None))
            else:
                self._cases.set_result(cases)

        threading.Thread(target=work, daemon=True).start()
        return self

    def cases(self) -> list[Case]:
        """Raises UnsupportedError, with the reason, if the original cannot be run."""
        return self._cases.result()

    def wait(self) -> None:
        self._cases.exception()

    def check_model(
        self, model: ir.Model, file: Path | None = None, backend: Backend = PLAIN
    ) -> CheckResult:
        return self.check_runner(backend.open(model, file), draws_alike=backend.draws_alike)

    def check_runner(self, run: Runner, *, draws_alike: bool = True) -> CheckResult:
        cases, self.got, self.failure = self.cases(), [], None
        errors: dict[str, list[OutputError]] = {n: [] for n in self._names if n in cases[0].wanted}
        by_chance = (
            set() if draws_alike and self.backend and self.backend.draws_alike else self._random
        )
        for number, case in enumerate(cases):
            try:
                results = run(case.feed)
            except Exception as error:
                problem, self.failure = f"the run fails: {cause(error)}", case
                return CheckResult(tuple(OutputError(x, False, problem=problem) for x in errors), 0)
            self.got.append(results)
            for name, found in errors.items():
                if name not in results:
                    found.append(OutputError(name, False, problem="it is missing"))
                elif name in by_chance:
                    found.append(OutputError(name, True))
                else:
                    found.append(self._judged(name, results[name], number))
                if not found[-1].ok and (self.failure is None or case.size < self.failure.size):
                    self.failure = case
        self.got = self.got if self.failure else []
        return CheckResult(tuple(self._summary(found) for found in errors.values()), len(cases))

    def _judged(self, name: str, got: Any, number: int) -> OutputError:
        """The usual tolerance suits the most sensitive models. Others answer to their own noise."""
        want = self.cases()[number].wanted[name]
        error = compare(name, got, want, self.tolerance)
        is_usual = self.tolerance.given_for(np.dtype("float32")) == [None, None]
        is_doubtful = error.relative > _SURELY_ROUNDING and is_usual and not self.tolerance.coarse
        if not is_doubtful or getattr(want, "dtype", None) != np.float32 or name not in self._noise:
            return error
        noise = self._noise[name]
        if error.relative > _TIMES_THE_NOISE * noise:
            note = f"rounding moves it by only {noise:.2g}"
            return replace(error, ok=False, note=note) if error.ok else error
        if not error.ok:
            self.amplifies_rounding = True
            note = (
                f"the model amplifies rounding: a change in its last bits moves this by {noise:.2g}"
            )
            return replace(error, note=note)
        return error

    @cached_property
    def _noise(self) -> dict[str, float]:
        """Returns how far each output moves when every weight and input changes in its last bit."""
        noise: dict[str, float] = {}
        if self.backend is None or self.backend.title != PLAIN.title:
            return noise
        with suppress(Exception):
            run = self.backend.open(precision.nudged_model(self.load()), None)
            for feed, wanted in self.cases():
                results = run({name: precision.nudged(value) for name, value in feed.items()})
                noise |= {x: max(distance(results[x], wanted[x]), noise.get(x, 0)) for x in wanted}
        return noise

    def _summary(self, errors: list[OutputError]) -> OutputError:
        name = errors[0].name
        values = [case.wanted[name] for case in self.cases()]
        vacuous = "it is random" if name in self._random else why_vacuous(values)
        return replace(worst(errors), proves_nothing=vacuous)


def _run_original(run: Runner, plan: InputPlan, *, draws: bool) -> list[Case]:
    cases: list[Case] = []
    complaint, failed = "its inputs are too large to make up", False
    for number in range(plan.runs):
        for attempt, feed in enumerate(plan.attempts(number)):
            try:
                cases.append(Case(feed, run(feed)))
                break
            except UnsupportedError as error:
                raise UnsupportedError(f"the original cannot be run: {error}") from None
            except Exception as error:
                if plan.is_given:
                    message = f"the original fails on the given feed: {cause(error)}"
                    raise GraphoptError(message) from None
                failed = True
                if not attempt:
                    complaint = f"the original fails on made-up inputs: {cause(error)}"
    if not cases:
        raise UnsupportedError(complaint)
    if failed and draws and (restart := getattr(run, "restart", None)):
        restart()  # A run that failed has drawn random numbers that no other model will.
        return [Case(feed, run(feed)) for feed, _ in cases]
    return cases


def _random_outputs(model: ir.Model) -> set[str]:
    if not any(map(is_random, all_nodes(model))):
        return set()
    in_functions = any(is_random(x) for f in model.functions.values() for x in walk(f.graph))
    tainted: set[ir.Value] = set()
    for node in model.graph:
        inner = (x for graph in subgraphs(node) for x in walk(graph))
        calls = in_functions and node.op_identifier() in model.functions
        if calls or any(map(is_random, (node, *inner))) or not tainted.isdisjoint(reads(node)):
            tainted.update(node.outputs)
    return {value.name or "" for value in model.graph.outputs if value in tainted}
