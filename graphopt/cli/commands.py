"""The commands that optimize, check and run. Each puts its outcome into words and into JSON."""

from __future__ import annotations

import textwrap
from argparse import Namespace
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from graphopt import api
from graphopt.accuracy.compare import Tolerance
from graphopt.accuracy.inputs import Wishes
from graphopt.accuracy.reducing import paths_for
from graphopt.accuracy.results import CheckResult
from graphopt.accuracy.verified import count_operators, optimize_verified
from graphopt.cli.display import size, table
from graphopt.cli.report import Report, feed_of, require_distinct, source_of, wrote
from graphopt.errors import about, printable
from graphopt.ir.nodes import opset_of
from graphopt.ir.saving import weight_bytes
from graphopt.parsers.source import Source
from graphopt.passes.catalog import catalog, reference_page
from graphopt.passes.interface import Interface
from graphopt.passes.options import Options
from graphopt.runtime.feeds import read_feed, write_arrays


def optimize(arguments: Namespace) -> Report:
    options = Options(
        target=arguments.target,
        opset=arguments.opset,
        fp16=arguments.fp16,
        fast_math=arguments.fast_math,
        skip=frozenset(arguments.skip),
    )
    interface = Interface(
        dict(arguments.input_shape), dict(arguments.dim), arguments.inputs, arguments.outputs
    )
    require_distinct(arguments.output, arguments.feed)
    source = Source(arguments.model, arguments.signature)
    result = optimize_verified(
        source,
        options,
        interface,
        check=not arguments.no_check,
        feed=feed_of(arguments),
        output=arguments.output,
    )
    before, after = result.before, count_operators(result.model)
    operators = sorted(before | after, key=lambda op: (after[op] - before[op], op))
    rows = [
        ("Operator", "Before", "After"),
        *((op, before[op], after[op]) for op in operators),
        ("All nodes", before.total(), after.total()),
        ("Weights", size(result.bytes_before), size(weight_bytes(result.model))),
    ]
    unchecked = result.unchecked or "--no-check was given"
    verdict = f"Checked: {result.check}." if result.check else f"UNCHECKED: {unchecked}"
    if result.check and source.tensorflow:
        verdict += " The reference is the unoptimized conversion, not TensorFlow."
    data = {
        "output": str(arguments.output),
        "opset": opset_of(result.model),
        "checked": result.check is not None,
        **({"check": _check_data(result.check)} if result.check else {"unchecked": unchecked}),
        "nodes": {"before": before.total(), "after": after.total()},
        "operators": {op: {"before": before[op], "after": after[op]} for op in operators},
        "rules": dict(result.trace.counts()),
        "left_out": [{"rule": step.rule, "node": step.node} for step in result.left_out],
    }
    return Report(f"{table(rows)}\n\n{verdict}\n{wrote(arguments.output)}", data)


def check(arguments: Namespace) -> Report:
    from graphopt.accuracy.checking import Request, run_check

    for path in paths_for(arguments.reduce) if arguments.reduce else ():
        require_distinct(path, arguments.feed)
    sizes = dict(arguments.input_shape), dict(arguments.dim)
    wishes = Wishes(feed_of(arguments) or {}, *sizes, dict(arguments.range), arguments.seed)
    tolerance = Tolerance(dict(arguments.rtol) or None, dict(arguments.atol) or None)
    is_cut = arguments.inputs or arguments.outputs
    source = source_of(arguments) if is_cut else Source(arguments.model, arguments.signature)
    other = arguments.other and Source(arguments.other)
    sides = source, other, arguments.backend, arguments.reference, arguments.ort_opt_level
    result = run_check(Request(*sides, wishes, tolerance, arguments.float64, arguments.reduce))
    lines = [f"{'ok' if output.ok else 'DIFFERS':8}{output}" for output in result.outputs]
    lines.append(f"Checked: {result}." if result.ok else "The results differ.")
    lines += [f"First at {result.culprit}."] * (result.culprit is not None)
    lines += [wrote(Path(path)) for path in result.reduced]
    return Report("\n".join(lines), _check_data(result), result.ok)


def run(arguments: Namespace) -> Report:
    require_distinct(arguments.output, arguments.model, arguments.feed)
    feed = read_feed(arguments.feed)
    with about(arguments.model):
        Source(arguments.model).require_apart(arguments.output)
        program = api.compile(
            source_of(arguments).model, backend=arguments.backend, tables=arguments.table
        )
        results = program.run(feed)
        write_arrays(arguments.output, results)
    outputs = {n: {"dtype": str(a.dtype), "shape": list(a.shape)} for n, a in results.items()}
    rows = [(name, found["dtype"], found["shape"]) for name, found in outputs.items()]
    data = {
        "output": str(arguments.output),
        "backend": program.backend,
        "device": program.device,
        "fallbacks": program.fallbacks,
        "outputs": outputs,
    }
    where = f"Ran on {program.backend} ({program.device})."
    return Report(f"{table(rows)}\n{where}\n{wrote(arguments.output)}", data)


def bench(arguments: Namespace) -> Report:
    from graphopt import timing
    from graphopt.rocm.gpus import gpu_named

    feed, gpu = feed_of(arguments), gpu_named(arguments.arch) if arguments.arch else None
    with about(arguments.model):
        timings = timing.bench(source_of(arguments), feed, gpu, arguments.seconds)
    inputs = ", ".join(f"{printable(name)} {shape}" for name, shape in timings.shapes.items())
    backends = [(name, f"{seconds * 1e3:,.3f}") for name, seconds in timings.backends.items()]
    kernels = sorted(timings.kernels.items(), key=lambda item: -item[1].seconds)
    kernels += [("All", timing.KernelFigures(*map(sum, zip(*(astuple(x) for _, x in kernels)))))]
    rows = [
        (name, x.launches, f"{x.seconds * 1e6:,.1f}", size(x.bytes), f"{x.roofline_share:.0%}")
        for name, x in kernels
    ]
    how = "measured" if timings.measured else "modelled"
    blocks = [
        f"Inputs: {inputs}",
        table([("Backend", "ms, measured"), *backends]),
        table(
            [(f"Kernel on {timings.arch}", "Launches", f"us, {how}", "Bytes", "Roofline"), *rows]
        ),
        *(f"Note: {note}." for note in timings.notes),
    ]
    return Report("\n\n".join(blocks), asdict(timings))


def rules(arguments: Namespace) -> Report:
    entries = catalog()
    indent = {"initial_indent": "    ", "subsequent_indent": "    "}
    text = "\n".join(
        f"{entry.name} ({entry.exactness})\n{textwrap.fill(entry.law, 100, **indent)}"  # type: ignore[arg-type]
        for entry in entries
    )
    data = {"rules": [entry._asdict() for entry in entries]}
    return Report(reference_page().rstrip() if arguments.markdown else text, data)


def _check_data(result: CheckResult) -> dict[str, Any]:
    return {"ok": result.ok, **asdict(result)}
