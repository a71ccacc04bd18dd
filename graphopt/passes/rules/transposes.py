"""Transposes."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir import forms
from graphopt.ir.nodes import made_by
from graphopt.passes.builder import Builder
from graphopt.passes.rule import Decline, Outcome, rule


@rule("Transpose")
def transpose_chain(b: Builder, x: ir.Value) -> Outcome:
    """Two Transposes in a row are one, with the permutations composed."""
    inner = made_by(x, "Transpose")
    if inner is None or inner in b.invalid:
        return None
    first, second = forms.permutation(b, inner), forms.permutation(b, b.node)
    if first is None or second is None:
        return Decline("the rank is not known")
    return b.Transpose(inner.inputs[0], perm=[first[axis] for axis in second])
