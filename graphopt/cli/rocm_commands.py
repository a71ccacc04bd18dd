"""The commands that prepare for AMD GPUs: compile, tune and doctor."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from graphopt.cli.display import table
from graphopt.cli.report import Report, require_distinct, source_of, wrote
from graphopt.errors import GraphoptError, about, printable
from graphopt.lowering.planner import Planner, planner_for
from graphopt.parsers.source import Source
from graphopt.rocm import table_files
from graphopt.rocm.advice import advise
from graphopt.rocm.gpus import Gpu, targets
from graphopt.rocm.installation import Machine, inspect_machine
from graphopt.rocm.tables import Table
from graphopt.rocm.toolchain import require_triton
from graphopt.rocm.workshop import Workshop
from graphopt.runtime.building import build_bundle, fitting_plans
from graphopt.runtime.gemms import gemm_model
from graphopt.runtime.gpu import GpuLauncher, has_gpu
from graphopt.tuner import search, shapes
from graphopt.tuner.explaining import explain
from graphopt.version import __version__

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def compile_(arguments: Namespace) -> Report:
    output = arguments.output or Path(arguments.model.absolute().name).with_suffix(".gopt")
    require_distinct(output, arguments.model, *arguments.table)
    gpus, tuned = targets(arguments.arch), table_files.load_table(arguments.model, arguments.table)
    with about(arguments.model):
        Source(arguments.model).require_apart(output)
        model = source_of(arguments).load()
        built = build_bundle(model, gpus, output, tuned, dump=arguments.dump, jobs=arguments.jobs)
    blocks = []
    for name, target in built.items():
        rows: list[Any] = [(name, "Launches", "VGPRs", "Spilled", "LDS bytes", "Matrix", "128-bit")]
        for kernel, x in target["kernels"].items():
            counts = (x[key] for key in ("launches", "vgprs", "spilled_vgprs", "lds_bytes"))
            flags = ("yes" if x[key] else "-" for key in ("matrix_instructions", "wide_loads"))
            rows.append((kernel, *counts, *flags))
        totals = f"{target['launches']} launches of {len(target['kernels'])} kernels"
        blocks.append(f"{table(rows)}\n{totals}\n")
    return Report("\n".join([*blocks, wrote(output)]), {"output": str(output), "targets": built})


def tune(arguments: Namespace) -> Report:
    if arguments.merge:
        return _merge(arguments)
    if not arguments.files:
        raise GraphoptError("name a model, or a CSV file of shapes (see 'graphopt tune --help')")
    require_triton()
    lists = [path for path in arguments.files if path.suffix.lower() in _TABLE_SUFFIXES]
    models = [path for path in arguments.files if path not in lists]
    listed = [row for path in lists for row in table_files.read_rows(path)]
    gpus = _gpus_to_tune(arguments)
    if arguments.explain:
        return _explain(arguments, gpus, models, shapes.listed_problems(listed, gpus))
    usual = table_files.model_table(models[0]) if len(models) == 1 else table_files.base_table()
    output = _table_to_write(arguments.output, usual)
    require_distinct(output, *models)
    problems = shapes.listed_problems(listed, gpus)
    for planner in (_planner(arguments, path) for path in models):
        problems += [
            x for gpu in gpus for x, _ in shapes.products_of(planner.plan(gpu), arguments.m)
        ]
    if not problems:
        return Report("There is no product with a static N and K to tune.", {"rows": []})
    outcomes = search.tune(
        list(dict.fromkeys(problems)), output, arguments.candidates, arguments.jobs
    )
    times = shapes.listed_times(listed)
    rows = [
        _problem_data(problem)
        | {
            "tiles": row.tiles,
            "us": row.microseconds,
            "source": "measured" if row.measured else "modelled",
            "new": is_new,
            "listed_us": times.get(problem.key),
        }
        for problem, row, is_new in outcomes
        if row is not None
    ]
    cells = [
        (*_problem_cells(x), f"{x['us']:.1f}", x["source"], x["listed_us"] or "") for x in rows
    ]
    titles = (*_PROBLEM_TITLES, "us", "Source", "Listed us" if times else "")
    kept = sum(not row["new"] for row in rows)
    ending = f"{wrote(output)}: {len(rows) - kept} new rows, and {kept} that it had"
    return Report(f"{table([titles, *cells])}\n\n{ending}", {"output": str(output), "rows": rows})


_PROBLEM_TITLES = ("Product", "GPU", "M", "Tile", "Waves", "Stages", "Split")


def _problem_data(problem: shapes.Problem) -> dict[str, Any]:
    (gpu, gemm, m), (n, k, dtype_a, dtype_b, form) = problem, problem.gemm
    key = {"gfx": gpu.arch, "cu_num": gpu.compute_units, "M": m, "N": n, "K": k}
    return key | {"dtype_a": dtype_a, "dtype_b": dtype_b, "form": form, "product": str(gemm)}


def _problem_cells(data: dict[str, Any]) -> tuple[object, ...]:
    tile, gpu = "x".join(map(str, data["tiles"][:3])), f"{data['gfx']}:{data['cu_num']}"
    return data["product"], gpu, data["M"], tile, *data["tiles"][3:]


def _gpus_to_tune(arguments: Namespace) -> list[Gpu]:
    return [GpuLauncher().gpu] if not arguments.arch and has_gpu() else targets(arguments.arch)


def _planner(arguments: Namespace, path: Path) -> Planner:
    with about(path):
        return planner_for(source_of(arguments, path).load(), fallback=True)


def _table_to_write(given: Path | None, usual: Path) -> Path:
    if given is None:
        try:
            usual.parent.mkdir(parents=True, exist_ok=True)
        except OSError:
            raise GraphoptError(f"cannot make {printable(str(usual.parent))}; give -o") from None
    return given or usual


def _merge(arguments: Namespace) -> Report:
    output = _table_to_write(arguments.output, table_files.base_table())
    rows = table_files.tuned_rows([*arguments.files, *arguments.table])
    if not rows and not output.exists():
        raise GraphoptError("there is no tuned row to merge")
    count = len(table_files.add_rows(output, rows))
    return Report(f"{wrote(output)}: {count} rows", {"output": str(output), "rows": count})


def _explain(
    arguments: Namespace, gpus: list[Gpu], models: list[Path], listed: list[shapes.Problem]
) -> Report:
    cases: list[tuple[Planner, Table, list[int]]] = [
        (_planner(arguments, path), table_files.load_table(path, arguments.table), arguments.m)
        for path in models
    ]
    for gemm in dict.fromkeys(problem.gemm for problem in listed):
        sizes = arguments.m or sorted({problem.m for problem in listed if problem.gemm == gemm})
        planner = planner_for(gemm_model(gemm), fallback=False)
        cases.append((planner, table_files.load_table(None, arguments.table), sizes))
    with Workshop(arguments.jobs) as workshop:
        rows = [
            _problem_data(problem) | {"tiles": tiles, "reason": reason}
            for planner, tuned, sizes in cases
            for plan in fitting_plans(planner, gpus, tuned, workshop)
            for problem, tiles, reason in explain(plan, tuned, sizes)
        ]
    lines = table([_PROBLEM_TITLES, *map(_problem_cells, rows)]).splitlines()
    reasons = ["Why", *(printable(str(row["reason"])) for row in rows)]
    return Report("\n".join(map("  ".join, zip(lines, reasons))), {"rows": rows})


def doctor(arguments: Namespace) -> Report:
    found = inspect_machine(Machine())
    advice, (rocms, gpus, torch, triton) = advise(found), found
    places = (
        " ".join(filter(None, (x.packaging, x.version, x.path and f"in {x.path}"))) for x in rocms
    )
    facts = {
        "graphopt": __version__,
        "ROCm": found.rocm_version
        and found.rocm_version + " (torch's)" * bool(torch and torch.rocm),
        "Packaging": "; ".join(places) or (found.rocm_version and "inside torch's wheel"),
        "AMD GPUs": ", ".join(f"{gpu.arch} with {gpu.compute_units} CUs" for gpu in gpus),
        "torch": torch and f"{torch.version}, built for {torch.build}",
        "Triton": triton and " ".join([triton.version, *(f"({x})" for x in triton.packages)]),
    }
    lines = [f"{name:11}{printable(str(fact or 'none'))}" for name, fact in facts.items()]
    lines += ["", advice.verdict, *(f"    {printable(command)}" for command in advice.commands)]
    data = {
        "graphopt": __version__,
        "rocm": found.rocm_version,
        "installations": [x._asdict() for x in rocms],
        "gpus": [x._asdict() for x in gpus],
        "torch": torch and torch._asdict(),
        "triton": triton and triton._asdict(),
    }
    return Report("\n".join(lines), data | advice._asdict())
