"""CausalConvWithState and LinearAttention, as ONNX and ONNX Runtime each spell them."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import onnx_ir as ir

from graphopt.ir.facts import Facts, all_ints
from graphopt.ir.nodes import COMPOSITE_DOMAIN, attr, attrs, optional
from graphopt.ir.polynomial import Dim

T = TypeVar("T")
CONVOLUTIONS = ("CausalConvWithState", "com.microsoft.CausalConvWithState")
RECURRENCES = ("LinearAttention", "com.microsoft.LinearAttention")
_READ = frozenset({"activation", "channels_last", "dilation", "state_channels_last"})


class ConvolutionForm(NamedTuple):
    dilation: int
    history: Dim
    """The length of the state."""
    silu: bool
    channels_last: bool
    state_channels_last: bool


class RecurrenceForm(NamedTuple):
    query_heads: int
    key_heads: int
    value_heads: int
    depth: int
    width: int

    @property
    def output_heads(self) -> int:
        return max(self.query_heads, self.value_heads)


def convolution_form(facts: Facts, node: ir.Node) -> ConvolutionForm | None:
    """None if a rank is unknown, and for ONNX Runtime's extensions."""
    x, w, past = (facts.shape(optional(node, index)) for index in (0, 1, 3))
    activation, dilation = attr(node, "activation", "none"), attr(node, "dilation", 1)
    others = {name: value for name, value in attrs(node).items() if value and name not in _READ}
    if not (x and w and len(x) == len(w) == 3) or others not in ({}, {"ndim": 1}):
        return None
    if activation not in ("none", "silu", "swish") or dilation < 1 or w[2] == 0:
        return None
    last, state_last = attr(node, "channels_last", 0), attr(node, "state_channels_last", -1)
    state_last = last if state_last < 0 else state_last
    # A composite's state may be longer than its taps reach.
    longer = node.domain == COMPOSITE_DOMAIN and past
    history = longer[1 if state_last else 2] if longer else (w[2] - 1) * dilation
    return ConvolutionForm(dilation, history, activation != "none", bool(last), bool(state_last))


def recurrence_form(facts: Facts, node: ir.Node) -> RecurrenceForm | None:
    """None unless the heads' sizes are known and suit each other."""
    shapes = [facts.shape(optional(node, index)) or () for index in range(3)]
    sizes = all_ints(tuple(shape[2] if len(shape) == 3 else None for shape in shapes))
    queries = attr(node, "q_num_heads", 0)
    values = attr(node, "v_num_heads", 0) or attr(node, "kv_num_heads", 0)
    if sizes is None or attr(node, "state_window", 0) or min(queries, values, *sizes) < 1:
        return None
    if sizes[0] % queries or sizes[2] % values or sizes[1] % (depth := sizes[0] // queries):
        return None
    form = RecurrenceForm(queries, sizes[1] // depth, values, depth, sizes[2] // values)
    divides = values % form.key_heads == 0 == form.output_heads % min(queries, values)
    return form if divides else None
