"""Runs the passes that the user has given, and checks what each leaves behind."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.errors import GraphoptError
from graphopt.ir.order import sort_model
from graphopt.ir.validation import validate
from graphopt.passes.engine.passes import Context, model_pass


@model_pass(lambda _, options: options.passes)
def user_passes(model: ir.Model, context: Context) -> None:
    for run_pass in context.options.passes:
        result = run_pass(model)
        returned = result.model if isinstance(result, ir.passes.PassResult) else result
        if isinstance(returned, ir.Model) and returned is not model:
            raise GraphoptError("a pass must change the model in place, not return another")
        sort_model(model)
        validate(model)
    context.forget_facts()
