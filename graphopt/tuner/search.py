"""Finds the best tiles for each product, and adds a row to a table as soon as it has one."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from graphopt import progress
from graphopt.compiler import planner_for
from graphopt.lowering.loop_ir.access import typical
from graphopt.lowering.schedule.planner import Planner
from graphopt.lowering.schedule.workload import Workload, estimate
from graphopt.lowering.templates.gemm import GEMM, GemmProblem
from graphopt.plan.steps import Launch, Plan
from graphopt.plan.tiles import Tiles
from graphopt.rocm.compile_pool import CompilePool
from graphopt.rocm.table_files import add_rows, rows_to_keep, with_architecture
from graphopt.rocm.tables import Gemm, Row, Table
from graphopt.runtime.launchers.base import Launcher, Work
from graphopt.runtime.launchers.choice import measuring_gpu
from graphopt.tuner.gemm_graphs import gemm_model
from graphopt.tuner.shapes import TuningCase

MEASURED_CANDIDATES, MODELLED_CANDIDATES = 24, 4
_MOST_BATCHES = 4
_log = logging.getLogger("graphopt")


class Tuned(NamedTuple):
    case: TuningCase
    row: Row | None
    """This is None if no candidate fits and is right."""
    is_new: bool


class _Candidate(NamedTuple):
    tiles: Tiles
    plan: Plan
    launches: tuple[Launch, ...]


def tune(
    cases: Sequence[TuningCase], table: Path, count: int | None = None, jobs: int | None = None
) -> list[Tuned]:
    """`count` candidates are tried for each case that `table` has no row as good for."""
    launcher = measuring_gpu()
    known = {row.key: row for row in map(with_architecture, rows_to_keep(table))}
    outcomes = []
    with CompilePool(jobs) as pool:
        for done, case in enumerate(cases):
            progress.report(f"tuning {case.gemm} M={case.m}", done, len(cases))
            timer = launcher if launcher and launcher.gpu.name == case.gpu.name else None
            if (row := known.get(case.key)) and (row.measured or timer is None):
                outcomes.append(Tuned(case, row, False))
                continue
            with progress.listening(lambda *_: None):
                row = _best_row(case, pool, timer, count)
            if row is None:
                _log.warning("no candidate serves %s M=%d", case.gemm, case.m)
            else:
                add_rows(table, [row])
            outcomes.append(Tuned(case, row, True))
    return outcomes


def _best_row(
    case: TuningCase, pool: CompilePool, timer: Launcher | None, count: int | None
) -> Row | None:
    gpu, waiting = case.gpu, _candidates(case)
    for _ in range(_MOST_BATCHES):
        batch = list(
            islice(waiting, count or (MEASURED_CANDIDATES if timer else MODELLED_CANDIDATES))
        )
        for launch in (launch for x in batch for launch in x.launches):
            pool.order(launch.kernel, gpu)
        fitting = [x for x in batch if all(pool.fits(y.kernel, gpu) for y in x.launches)]
        if timer is None:
            times = {x.tiles: _modelled(case, x, pool) for x in fitting}
        else:
            times = dict(_measured(case, fitting, timer))
        if times:
            best = min(times, key=times.__getitem__)
            return _row(case, best, times[best], measured=timer is not None)
    return None


def _row(case: TuningCase, tiles: Tiles, time: float, *, measured: bool = False) -> Row:
    gpu, gemm, m = case
    return Row(gpu.arch, gpu.compute_units, m, gemm, tuple(tiles), round(time * 1e6, 3), measured)


@lru_cache(maxsize=16)
def _planner(gemm: Gemm) -> Planner:
    return planner_for(gemm_model(gemm), fallback=False)


def _candidates(case: TuningCase) -> Iterator[_Candidate]:
    """Yields the candidates in the cost model's order."""
    gpu, gemm, m = case
    (step,) = _planner(gemm).plan(gpu).kernel_steps
    sized = Workload.of_launch(step.general).problem.at(lambda size: typical(size, m))
    assert isinstance(sized, GemmProblem)
    for tiles in sorted(GEMM.candidates(sized, gpu), key=lambda x: GEMM.seconds(sized, x, gpu)):
        plan = _planner(gemm).plan(gpu, None, Table([_row(case, tiles, 1)]))
        launches = next(plan.kernel_steps).pick(lambda size: typical(size, m))
        if launches[0].tiles == tiles:
            yield _Candidate(tiles, plan, launches)


def _modelled(case: TuningCase, candidate: _Candidate, pool: CompilePool) -> float:
    gpu = case.gpu
    return sum(
        estimate(
            x, lambda size: typical(size, case.m), gpu, pool.built(x.kernel, gpu).resources
        ).seconds
        for x in candidate.launches
    )


def _measured(
    case: TuningCase, batch: Sequence[_Candidate], timer: Launcher
) -> Iterator[tuple[Tiles, float]]:
    from graphopt.runtime.executor import Executor
    from graphopt.tuner.operands import Operands

    operands, times = Operands(case.gemm, case.m, timer.device), []

    def watch(_: Launch, __: object, work: Work) -> None:
        times.append(timer.seconds(work))

    for candidate in batch:
        times.clear()
        if operands.agree_with(
            Executor(candidate.plan, timer).run(operands.feed, watch=watch)["y"]
        ):
            yield candidate.tiles, sum(times)
        else:
            _log.warning("%s gives wrong results for %s", candidate.tiles, case.gemm)
