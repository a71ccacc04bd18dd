"""Finds the best tiles for each product, and adds a row to a table as soon as it has one."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from graphopt import progress
from graphopt.lowering.access import typical
from graphopt.lowering.plan import Launch, Plan
from graphopt.lowering.planner import Planner, planner_for
from graphopt.lowering.tuning.candidates import Tiles, candidates
from graphopt.lowering.tuning.profile import Profile
from graphopt.lowering.tuning.roofline import launch_seconds, seconds
from graphopt.rocm.table_files import add_rows, rows_to_keep, with_architecture
from graphopt.rocm.tables import Gemm, Row, Table
from graphopt.rocm.workshop import Workshop
from graphopt.runtime.gemms import gemm_model
from graphopt.runtime.launchers.base import Launcher, Work
from graphopt.runtime.launchers.choice import measuring_gpu
from graphopt.tuner.shapes import Problem

MEASURED_CANDIDATES, MODELLED_CANDIDATES = 24, 4
_MOST_BATCHES = 4
_log = logging.getLogger("graphopt")


class Outcome(NamedTuple):
    problem: Problem
    row: Row | None
    """None if no candidate fits and is right."""
    is_new: bool


class _Candidate(NamedTuple):
    tiles: Tiles
    plan: Plan
    launches: tuple[Launch, ...]


def tune(
    problems: Sequence[Problem], table: Path, count: int | None = None, jobs: int | None = None
) -> list[Outcome]:
    """`count` candidates are tried for each problem that `table` has no row as good for."""
    launcher = measuring_gpu()
    known = {row.key: row for row in map(with_architecture, rows_to_keep(table))}
    outcomes = []
    with Workshop(jobs) as workshop:
        for done, problem in enumerate(problems):
            progress.report(f"tuning {problem.gemm} M={problem.m}", done, len(problems))
            timer = launcher if launcher and launcher.gpu.name == problem.gpu.name else None
            if (row := known.get(problem.key)) and (row.measured or timer is None):
                outcomes.append(Outcome(problem, row, False))
                continue
            with progress.listening(lambda *_: None):
                row = _best_row(problem, workshop, timer, count)
            if row is None:
                _log.warning("no candidate serves %s M=%d", problem.gemm, problem.m)
            else:
                add_rows(table, [row])
            outcomes.append(Outcome(problem, row, True))
    return outcomes


def _best_row(
    problem: Problem, workshop: Workshop, timer: Launcher | None, count: int | None
) -> Row | None:
    gpu, waiting = problem.gpu, _candidates(problem)
    for _ in range(_MOST_BATCHES):
        batch = list(
            islice(waiting, count or (MEASURED_CANDIDATES if timer else MODELLED_CANDIDATES))
        )
        for launch in (launch for x in batch for launch in x.launches):
            workshop.order(launch.kernel, gpu)
        fitting = [x for x in batch if all(workshop.fits(y.kernel, gpu) for y in x.launches)]
        if timer is None:
            times = {x.tiles: _modelled(problem, x, workshop) for x in fitting}
        else:
            times = dict(_measured(problem, fitting, timer))
        if times:
            best = min(times, key=times.__getitem__)
            return _row(problem, best, times[best], measured=timer is not None)
    return None


def _row(problem: Problem, tiles: Tiles, time: float, *, measured: bool = False) -> Row:
    gpu, gemm, m = problem
    return Row(gpu.arch, gpu.compute_units, m, gemm, tuple(tiles), round(time * 1e6, 3), measured)


@lru_cache(maxsize=16)
def _planner(gemm: Gemm) -> Planner:
    return planner_for(gemm_model(gemm), fallback=False)


def _at(launch: Launch, m: int) -> Profile[int]:
    assert launch.profile is not None
    return launch.profile.at(lambda size: typical(size, m))


def _candidates(problem: Problem) -> Iterator[_Candidate]:
    """In the cost model's order."""
    gpu, gemm, m = problem
    (task,) = _planner(gemm).plan(gpu).tasks
    profile = _at(task.general, m)
    for tiles in sorted(candidates(profile, gpu), key=lambda x: seconds(profile, x, gpu)):
        plan = _planner(gemm).plan(gpu, None, Table([_row(problem, tiles, 1)]))
        launches = next(plan.tasks).pick(lambda size: typical(size, m))
        if launches[0].tiles == tiles:
            yield _Candidate(tiles, plan, launches)


def _modelled(problem: Problem, candidate: _Candidate, workshop: Workshop) -> float:
    gpu = problem.gpu
    return sum(
        launch_seconds(_at(x, problem.m), x.tiles, gpu, workshop.built(x.kernel, gpu).resources)
        for x in candidate.launches
    )


def _measured(
    problem: Problem, batch: Sequence[_Candidate], timer: Launcher
) -> Iterator[tuple[Tiles, float]]:
    from graphopt.runtime.executor import Executor
    from graphopt.tuner.operands import Operands

    operands, times = Operands(problem.gemm, problem.m, timer.device), []

    def watch(_: Launch, __: object, work: Work) -> None:
        times.append(timer.seconds(work))

    for candidate in batch:
        times.clear()
        if operands.agree_with(
            Executor(candidate.plan, timer).run(operands.feed, watch=watch)["y"]
        ):
            yield candidate.tiles, sum(times)
        else:
            _log.warning("%s gives wrong results for %s", candidate.tiles, problem.gemm)
