"""Tries the compiler's rewrites on the CPU first, and notes any that change the results."""

from __future__ import annotations

import logging
from dataclasses import replace

import onnx_ir as ir

from graphopt.accuracy.backends.runners import onnx_runtime
from graphopt.accuracy.compare import USUAL
from graphopt.accuracy.inputs.generated import InputSpec
from graphopt.accuracy.reference import Reference
from graphopt.accuracy.verified import OptimizeRequest, optimize_until_right
from graphopt.composites.common.targets import TargetName
from graphopt.errors import GraphoptError
from graphopt.ir.io.extras import LeftOut, copy_model, extras_of, set_extras
from graphopt.ir.io.weights import weight_bytes
from graphopt.ir.nodes import all_nodes
from graphopt.parsers.source import Source
from graphopt.passes.engine.options import Options
from graphopt.passes.engine.rule import Exactness
from graphopt.passes.pipeline import optimize_in_place
from graphopt.passes.rules import RULES
from graphopt.passes.rules.fused_layers import ONLY_ON_REQUEST
from graphopt.passes.transforms.legalize import expanded

_MOST_WEIGHT_BYTES, _LONGEST_RUN_SECONDS = 512 << 20, 10
"""A larger or slower model is one that was not meant for a CPU."""
_log = logging.getLogger("graphopt")


def screened(model: ir.Model, target: TargetName) -> ir.Model:
    """Returns the model, unchanged but for a note of what the compiler must leave out."""
    if weight_bytes(model) > _MOST_WEIGHT_BYTES:
        return model
    if target == "triton" and any(x.op_type == "DynamicQuantizeLinear" for x in all_nodes(model)):
        return model  # The kernels' own rounding flips its steps, whichever rules fire.
    options = Options(target, skip=ONLY_ON_REQUEST)
    try:
        fired = optimize_in_place(trial := copy_model(model), options).counts().keys()
        rounding = {x for x in fired & RULES.keys() if RULES[x].exactness is Exactness.ROUNDING}
        if rounding <= {"fold_constants"}:
            return model
        request = OptimizeRequest(Source(model), options)
        reference = Reference(request.load, model, USUAL)
        reference.start(model, None, InputSpec(), onnx_runtime(seconds=_LONGEST_RUN_SECONDS))
        if reference.check_model(expanded(trial)).ok:
            return model
        result = optimize_until_right(request, request.load(), reference)
    except (GraphoptError, MemoryError) as error:
        _log.debug("the rewrites are not checked: %s", error)
        return model
    left_out = LeftOut(frozenset(x.rule for x in result.left_out), result.options.exact_outputs)
    set_extras(model, replace(extras_of(model), left_out=left_out))
    return model
