"""Optimizes a model, checks the result and writes it."""

from __future__ import annotations

import logging
from argparse import Namespace
from dataclasses import replace

from graphopt.accuracy.inputs.generated import InputSpec
from graphopt.accuracy.verified import Optimized, OptimizeRequest, optimize_verified
from graphopt.cli.common import (
    Reply,
    check_data,
    feed_of,
    interface_of,
    reporting,
    require_distinct,
    wrote,
)
from graphopt.cli.display import paint, table
from graphopt.cli.peer_flags import flag_of, peer_options
from graphopt.compat.options import amended
from graphopt.errors import GraphoptError
from graphopt.ir.census import by_change, census_of
from graphopt.ir.nodes import opset_of
from graphopt.notation import amount, counted
from graphopt.parsers.source import Source
from graphopt.passes.engine.options import Options

_log = logging.getLogger("graphopt")


def main(arguments: Namespace) -> Reply:
    require_distinct(arguments.output, arguments.feed)
    request = _request(arguments)
    with reporting(arguments.report, arguments.output, arguments.model, arguments.feed) as page:
        result = optimize_verified(request)
        if page:
            from graphopt.report.rewrites import optimizer_report

            page.write(optimizer_report(arguments.model.name, arguments.output.name, result))
    if arguments.quiet:
        result.warn_if_unchecked()
    defaults = sum(value.is_initializer() for value in result.model.graph.inputs)
    if defaults and not arguments.mutable_initializer:
        weights = counted(defaults, "weight")
        _log.info("the inputs include %s, which no rule may touch without --freeze", weights)
    return _outcome(arguments, request, result)


def _request(arguments: Namespace) -> OptimizeRequest:
    options = Options(
        target=arguments.target,
        opset=arguments.opset,
        fp16=arguments.fp16,
        fast_math=arguments.fast_math,
        skip=frozenset(arguments.skip),
    )
    request = OptimizeRequest(
        Source(arguments.model, arguments.signature),
        options,
        replace(interface_of(arguments), freeze=arguments.freeze),
        not arguments.no_check,
        InputSpec(feed_of(arguments) or {}),
        output=arguments.output,
        diffs=arguments.report is not None,
        dump=arguments.dump,
    )
    ends = {"inputs": arguments.inputs, "outputs": arguments.outputs}  # They may name types.
    asked = amended(request, ends | peer_options(arguments), flag_of)
    if arguments.no_check:
        is_checking = asked.input_spec != request.input_spec or asked.tolerance != request.tolerance
        if is_checking or arguments.model_check or arguments.check_n:
            raise GraphoptError("--no-check contradicts the other arguments, which ask for a check")
    return asked


def _outcome(arguments: Namespace, request: OptimizeRequest, result: Optimized) -> Reply:
    before, after = result.before, census_of(result.model)
    operators, nodes = by_change(before, after), (before.operators.total(), after.operators.total())
    rows = [
        ("Operator", "Before", "After"),
        *operators,
        ("All nodes", *nodes),
        ("Weights", amount(before.weight_bytes), amount(after.weight_bytes)),
    ]
    unchecked = result.unchecked or "--no-check was given"
    if result.check:
        verdict = f"{paint('Checked:', 'green')} {result.check}."
    else:
        verdict = f"{paint('UNCHECKED:', 'yellow')} {unchecked}"
    if result.check and request.source.tensorflow:
        verdict += " The reference is the unoptimized conversion, not TensorFlow."
    data = {
        "output": str(arguments.output),
        "opset": opset_of(result.model),
        "checked": result.check is not None,
        **({"check": check_data(result.check)} if result.check else {"unchecked": unchecked}),
        "nodes": dict(zip(("before", "after"), nodes)),
        "operators": {op: {"before": old, "after": new} for op, old, new in operators},
        "rules": dict(result.trace.counts()),
        "left_out": [{"rule": step.rule, "node": step.node} for step in result.left_out],
    }
    text = f"{table(rows)}\n\n{verdict}\n{wrote(arguments.output, arguments.report)}"
    return Reply(text, data, is_receipt=True)
