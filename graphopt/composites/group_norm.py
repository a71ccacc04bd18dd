"""Group normalization of `(x, scale, bias)`, with one scale and one bias for each channel."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from graphopt.composites.common.composite import CANONICAL, Call, Composite, Spelling
from graphopt.errors import GraphoptError
from graphopt.ir.analysis.facts import Facts, all_ints
from graphopt.ir.analysis.registry import Result
from graphopt.ir.building.factory import NodeFactory, known
from graphopt.ir.nodes import attr, attrs, describe, operand
from graphopt.ir.symbolic.dims import Shape


def _infer(facts: Facts, node: ir.Node) -> Result:
    x = facts[node.inputs[0]]
    if fault := _group_norm_fault(facts, node, x.shape):
        raise GraphoptError(f"{describe(node)}: {fault}")
    return Result(x.dtype, x.shape)


def scales_per_group(facts: Facts, node: ir.Node) -> bool:
    """GroupNormalization has a scale for each group in opset 18, for each channel from 21."""
    return not node.domain and facts.opset < 21


def _group_norm_fault(facts: Facts, node: ir.Node, shape: Shape | None) -> str | None:
    groups = attr(node, "num_groups", 0)
    if groups < 1:
        return f"num_groups is {groups}, but must be positive"
    if shape is not None and len(shape) < 2:
        return f"the input has rank {len(shape)}, but needs a batch and a channel axis"
    channels = None if shape is None else shape[1]
    if isinstance(channels, int) and channels % groups:
        return f"{channels} channels do not divide into {groups} groups"
    unit, needed = ("group", groups) if scales_per_group(facts, node) else ("channel", channels)
    for role, value in zip(("scale", "bias"), node.inputs[1:]):
        given = facts.shape(value)
        if given is not None and len(given) != 1:
            return f"{role} has rank {len(given)}, but must be a vector"
        if given and isinstance(given[0], int) and isinstance(needed, int) and given[0] != needed:
            return (
                f"{role} has {given[0]} elements, but opset {facts.opset} needs {needed}, "
                f"one for each {unit}"
            )
    return None


def _channels(b: NodeFactory, x: ir.Value) -> int:
    return known(all_ints(known(b.shape(x), "the rank")[1:2]), "the channel count")[0]


def _read_per_group(b: NodeFactory, node: ir.Node) -> Call:
    x, channels = operand(node, 0), _channels(b, operand(node, 0))
    groups = b.constant(np.arange(channels) // (channels // attr(node, "num_groups")))
    return Call([x, *(b.Gather(vector, groups) for vector in node.inputs[1:])], attrs(node))


def _written_out(b: NodeFactory, call: Call) -> list[ir.Value]:
    x, scale, bias = map(call.operand, range(3))
    groups, channels = call.attr("num_groups"), _channels(b, x)
    ones, zeros = (b.constant([n] * groups, known(b.dtype(x), "the type")) for n in (1, 0))
    sizes = all_ints(known(b.shape(x), "the rank")[1:])  # An empty batch leaves a -1 undecided.
    grouped = b.Reshape(x, b.constant([0, groups, math.prod(sizes) // groups if sizes else -1]))
    normal = b.InstanceNormalization(grouped, ones, zeros, epsilon=call.attr("epsilon"))
    column = b.constant([channels] + [1] * (known(b.rank(x), "the rank") - 2))
    scaled = b.Mul(b.Reshape(normal, b.Shape(x)), b.Reshape(scale, column))
    return [b.Add(scaled, b.Reshape(bias, column))]


_SPELLINGS = [
    Spelling(since=21),
    Spelling(since=18, until=20, targets=(), read=_read_per_group),  # ONNX has deprecated it.
    CANONICAL,
]
GROUP_NORM = Composite("GroupNormalization", _SPELLINGS, _infer, _written_out)
