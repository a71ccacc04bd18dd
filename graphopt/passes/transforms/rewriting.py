"""The passes that apply rules. Each runs its phase until nothing changes."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.passes.engine.passes import Context, model_pass
from graphopt.passes.engine.rule import Exactness, Phase, Rule
from graphopt.passes.rules import RULES
from graphopt.passes.transforms.layout import move_channels_first
from graphopt.passes.transforms.opsets.conversion import changes_opset

_MOST_ROUNDS = 4


@model_pass(lambda model, options: changes_opset(model, options) or options.passes)
def simplify_first(_: ir.Model, context: Context) -> None:
    """A conversion needs axes and sizes as constants, and the user's passes a tidy graph."""
    _run_phase(context, Phase.SIMPLIFY)
    context.builder.facts.rule_out_small_inputs()
    _run_phase(context, Phase.SIMPLIFY)


@model_pass()
def simplify(_: ir.Model, context: Context) -> None:
    _run_phase(context, Phase.SIMPLIFY)
    context.builder.facts.rule_out_small_inputs()


@model_pass()
def fuse(_: ir.Model, context: Context) -> None:
    _run_phase(context, Phase.FUSE)


@model_pass()
def finish(_: ir.Model, context: Context) -> None:
    """What the rules clear away may open up another layout, so this takes a few rounds."""
    _run_phase(context, Phase.FINISH)
    for _round in range(_MOST_ROUNDS):
        if not any([context.builder.facts.rule_out_small_inputs(), move_channels_first(context)]):
            break
        _run_phase(context, Phase.FINISH)


def _run_phase(context: Context, phase: Phase) -> None:
    rules = [x for x in (*RULES.values(), *context.options.rules) if _is_enabled(x, context)]
    if any(rule.phase == phase for rule in rules):
        context.driver().run(rule for rule in rules if rule.phase <= phase)


def _is_enabled(rule: Rule, context: Context) -> bool:
    options = context.options
    if rule.name in options.skip or (rule.exactness is Exactness.FINITE and not options.fast_math):
        return False
    return rule.when is None or rule.when(context.builder)
