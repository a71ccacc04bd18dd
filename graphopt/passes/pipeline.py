"""The order of the optimizer's work."""

from __future__ import annotations

import logging

import onnx_ir as ir

from graphopt.errors import GraphoptError, UnsupportedError, quote, suggestion
from graphopt.ir.extras import extras_of
from graphopt.ir.infer import Analysis, analyze
from graphopt.ir.nodes import opset_of
from graphopt.ir.order import sort_model
from graphopt.ir.validation import OLDEST_OPSET, require_known_opset, validate
from graphopt.passes import cleanup
from graphopt.passes.builder import Builder
from graphopt.passes.catalog import catalog
from graphopt.passes.driver import Driver
from graphopt.passes.editing import Names, make_names_unique
from graphopt.passes.half import convert_to_half
from graphopt.passes.layout import choose_layout
from graphopt.passes.opsets.conversion import convert_opset, require_convertible
from graphopt.passes.options import Options, Pass
from graphopt.passes.rule import Exactness, Phase, Rule
from graphopt.passes.rules import RULES
from graphopt.passes.trace import Trace

_MOST_ROUNDS = 4
_AFTER_HALF = ("cast_chain", "same_type", "common_subexpression", "fold_constants")
_log = logging.getLogger("graphopt")


def optimize_in_place(model: ir.Model, options: Options, trace: Trace | None = None) -> Trace:
    """`model` must be sorted and valid, as the parser leaves it."""
    _require_known_rules(options)
    require_known_opset(model)
    if options.opset is not None:
        require_convertible(options.opset)
    trace = trace or Trace()
    if reason := _reason_to_leave_alone(model):
        if options.fp16 or options.opset not in (None, opset_of(model)):
            raise UnsupportedError(f"the model cannot be converted: {reason}")
        _log.warning("the graph is left as it is: %s", reason)
        return trace
    cleanup.unlist_legacy_weights(model)
    if cleanup.SHARE_WEIGHTS not in options.skip:
        cleanup.share_weights(model)
    builder = prepare(model, options)
    converts = options.opset not in (None, opset_of(model))
    if converts or options.passes:
        _rewrite(builder, trace, Phase.SIMPLIFY)
        builder.rule_out_small_inputs()
        _rewrite(builder, trace, Phase.SIMPLIFY)
        if converts:
            _convert(model, builder)
        for run_pass in options.passes:
            _run_user_pass(run_pass, model)
        builder = prepare(model, options)
    for phase in Phase:
        _rewrite(builder, trace, phase)
        if phase is Phase.SIMPLIFY:
            builder.rule_out_small_inputs()
            choose_layout(builder, trace)
    # What the rules have cleared away may open up another choice.
    for _ in range(_MOST_ROUNDS):
        if not any([builder.rule_out_small_inputs(), choose_layout(builder, trace)]):
            break
        _rewrite(builder, trace, max(Phase))
    if options.fp16:
        convert_to_half(builder)
        builder = prepare(model, options)
        Driver(builder, trace).run(RULES[x] for x in _AFTER_HALF if x not in options.skip)
    finish(model, builder)
    return trace


def _rewrite(builder: Builder, trace: Trace, phase: Phase) -> None:
    rules = [
        rule for rule in (*RULES.values(), *builder.options.rules) if _is_enabled(rule, builder)
    ]
    if any(rule.phase == phase for rule in rules):
        Driver(builder, trace).run(rule for rule in rules if rule.phase <= phase)


def _convert(model: ir.Model, old: Builder) -> None:
    assert old.options.opset is not None
    cleanup.remove_unused_functions(model)
    model.opset_imports[""] = old.options.opset
    convert_opset(old, Builder(model, old.options, old.names))


def _run_user_pass(run_pass: Pass, model: ir.Model) -> None:
    result = run_pass(model)
    returned = result.model if isinstance(result, ir.passes.PassResult) else result
    if isinstance(returned, ir.Model) and returned is not model:
        raise GraphoptError("a pass must change the model in place, not return another")
    sort_model(model)
    validate(model)


def prepare(model: ir.Model, options: Options) -> Builder:
    names = Names(model)
    make_names_unique(model, names)
    return Builder(model, options, names)


def finish(model: ir.Model, builder: Builder) -> None:
    cleanup.remove_unused_functions(model)
    cleanup.remove_unused_weights(model)
    if builder.options.annotate:
        facts: Analysis = builder
        if builder.has_bounds:  # The nodes that gave them may be gone.
            (facts := analyze(model)).rule_out_small_inputs()
        cleanup.annotate_shapes(model, facts)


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
    known = [*(entry.name for entry in catalog()), *(rule.name for rule in options.rules)]
    for name in sorted(options.skip.difference(known)):
        raise GraphoptError(f"there is no rule named {quote(name)}{suggestion(name, known)}")
