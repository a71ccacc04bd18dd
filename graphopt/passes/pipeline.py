"""The order of the optimizer's work."""

from __future__ import annotations

import difflib
import logging

import onnx_ir as ir

from graphopt.errors import GraphoptError, quote
from graphopt.ir.extras import extras_of
from graphopt.ir.nodes import opset_of
from graphopt.ir.validation import OLDEST_OPSET, require_known_opset
from graphopt.passes import cleanup
from graphopt.passes.builder import Builder
from graphopt.passes.driver import Driver
from graphopt.passes.editing import Names, make_names_unique
from graphopt.passes.options import Options
from graphopt.passes.rule import Exactness, Phase, Rule
from graphopt.passes.rules import RULES
from graphopt.passes.trace import Trace

_log = logging.getLogger("graphopt")


def optimize_in_place(model: ir.Model, options: Options) -> Trace:
    """`model` must be sorted and valid, as the parser leaves it."""
    _require_known_rules(options)
    require_known_opset(model)
    trace = Trace()
    if reason := _reason_to_leave_alone(model):
        _log.warning("the graph is left as it is: %s", reason)
        return trace
    builder = prepare(model, options)
    if cleanup.SHARE_WEIGHTS not in options.skip:
        cleanup.share_weights(model)
    driver, rules = Driver(builder, trace), [r for r in RULES.values() if _is_enabled(r, builder)]
    for phase in Phase:
        if any(rule.phase == phase for rule in rules):
            driver.run(rule for rule in rules if rule.phase <= phase)
    finish(model, builder)
    return trace


def prepare(model: ir.Model, options: Options) -> Builder:
    cleanup.unlist_legacy_weights(model)
    names = Names(model)
    make_names_unique(model, names)
    return Builder(model, options, names)


def finish(model: ir.Model, builder: Builder) -> None:
    cleanup.remove_unused_functions(model)
    cleanup.remove_unused_weights(model)
    cleanup.annotate_shapes(model, builder)


def _is_enabled(rule: Rule, builder: Builder) -> bool:
    options = builder.options
    if rule.name in options.skip or (rule.exactness is Exactness.FINITE and not options.fast_math):
        return False
    return rule.when is None or rule.when(builder)


def _reason_to_leave_alone(model: ir.Model) -> str | None:
    if extras_of(model).training_info:
        return "its training graphs may read any value and change any weight"
    if 0 < opset_of(model) < OLDEST_OPSET:
        return f"operators broadcast differently before opset {OLDEST_OPSET}"
    return None


def _require_known_rules(options: Options) -> None:
    known = [*RULES, cleanup.SHARE_WEIGHTS]
    for name in sorted(options.skip.difference(known)):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"; did you mean {quote(close[0])}?" if close else ""
        raise GraphoptError(f"there is no rule named {quote(name)}{hint}")
