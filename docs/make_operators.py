"""Writes the operator table from the lowerings: python docs/make_operators.py"""

from __future__ import annotations

import ast
import inspect
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

from graphopt.lowering.ops import LOWERINGS

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
# Operators with kernels

<!-- Written by docs/make_operators.py. -->

Kernels compute in float32, float64, float16, bfloat16, bool and the integers of 8 to 64 bits. Axes,
pads, scales and slice bounds must be constants or follow from shapes. An operator that is not
listed, or that declines, is lowered through its function body if ONNX gives it one, as with
RotaryEmbedding and the losses. The host drives If and Loop. All else runs in ONNX Runtime.

| Family | Operators | A node declines if |
|---|---|---|
"""


def refusals(module: ModuleType) -> list[str]:
    """The fixed texts that the module gives to NoLowering."""
    calls = (x for x in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(x, ast.Call))
    found = []
    for call in sorted(calls, key=lambda call: call.lineno):
        if ast.unparse(call.func) == "NoLowering":
            parts = getattr(call.args[0], "values", call.args)
            found.append("".join(_spelled(part, module) for part in parts))
    return list(dict.fromkeys(found))


def _spelled(part: ast.expr, module: ModuleType) -> str:
    if isinstance(part, ast.FormattedValue):
        return str(vars(module).get(ast.unparse(part.value), "that type"))
    return ast.literal_eval(part)


def page() -> str:
    families = defaultdict(list)
    for op, function in sorted(LOWERINGS.items()):
        families[function.__module__].append(op)
    rows = (
        (name.rpartition(".")[2], ", ".join(ops), "; ".join(refusals(sys.modules[name])))
        for name, ops in sorted(families.items())
    )
    return INTRODUCTION + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
