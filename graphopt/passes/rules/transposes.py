"""Transposes, moved through other operators until they meet and cancel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphopt.ir import forms
from graphopt.ir.dims import at_most
from graphopt.ir.nodes import attr, made_by, op_of, operand, present
from graphopt.ir.ops import ELEMENTWISE, REDUCTIONS
from graphopt.passes import spelling
from graphopt.passes.builder import Builder
from graphopt.passes.matching import sole
from graphopt.passes.rule import Decline, Exactness, Outcome, Phase, rule

Perm = tuple[int, ...]
_LARGEST_REGION = 64
_ALONG_AXIS = ("Concat", "LogSoftmax", "Softmax")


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


@rule("Reshape")
def transpose_between_reshapes(b: Builder, turned: ir.Value, target: ir.Value) -> Outcome:
    """Merging the leading axes, swapping the last two and unmerging is one Transpose."""
    swap = sole(turned, "Transpose")
    merge = made_by(swap.inputs[0], "Reshape") if swap and swap not in b.invalid else None
    if not swap or not merge or forms.permutation(b, swap) != (0, 2, 1):
        return None
    source, merged = b.shape(merge.inputs[0]), b.shape(swap.inputs[0])
    if not source or not merged or len(source) < 3:
        return None
    swapped = (*source[:-2], source[-1], source[-2])
    proved = (merged[1:], b.shape(b.output)) == (source[-2:], swapped)
    # With a length of 0, the shapes are odd, but the second Reshape then fails or is empty anyway.
    as_asked = ((b.dims(merge.inputs[1]) or ())[1:], b.dims(target)) == (source[-2:], swapped)
    if not proved and not (
        as_asked and len(source) > 3 and all(at_most(1, size) for size in swapped[1:-1])
    ):
        return Decline("the leading axes are not restored")
    rank = len(source)
    return b.Transpose(merge.inputs[0], perm=[*range(rank - 2), rank - 1, rank - 2])


@rule("Transpose", exactness=Exactness.ROUNDING, phase=Phase.FINISH)
def cancel_transposes(b: Builder, x: ir.Value) -> Outcome:
    """Transposes around elementwise operators, reductions, Softmax, Concat, Slice and Pad cancel,
    or fold into constants, when that leaves fewer of them.
    """
    perm = forms.permutation(b, b.node)
    region = _region(b, x, len(perm)) if perm else []
    if not perm or not region:
        return None
    inside = {node.outputs[0] for node in region}
    leaves = dict.fromkeys(v for node in region for v in _data_inputs(node) if v not in inside)
    costs = [_cost(b, leaf, perm, region) for leaf in leaves]
    if None in costs or sum(filter(None, costs)) >= 1:
        return Decline("it would take as many Transposes")
    last = len(perm) - 1
    if (
        any(op_of(n) == "ReduceMean" and forms.reduced_axes(b, n) == (last,) for n in region)
        and perm[-1] != last
    ):
        return Decline("runtimes fuse a norm only on the last axis")
    moved = {leaf: _transposed(b, leaf, perm) for leaf in leaves}
    for node in region:
        moved[node.outputs[0]] = _in_layout(b, node, [moved[v] for v in _data_inputs(node)], perm)
    return moved[x]


def _region(b: Builder, x: ir.Value, rank: int) -> list[ir.Node]:
    """The nodes that can change layout and that only lead to the Transpose at hand, in order."""
    found: dict[ir.Node, None] = {}
    pending = [x]
    while pending and len(found) < _LARGEST_REGION:
        value = pending.pop()
        node = value.producer()
        if node is None or node in found or value.is_graph_output() or b.rank(value) != rank:
            continue
        readers_inside = all(user is b.node or user in found for user in value.consumers())
        if readers_inside and node.graph is b.graph and _can_move(b, node):
            found[node] = None
            pending += _data_inputs(node)
    return list(reversed(found))


def _can_move(b: Builder, node: ir.Node) -> bool:
    op = op_of(node)
    if node in b.invalid or not b.is_standard(node) or node.domain:
        return False
    if op in REDUCTIONS:
        return bool(attr(node, "keepdims", 1) and forms.reduced_axes(b, node))
    if op == "Slice":
        return b.opset >= 10 and bool(forms.slice_cuts(b, node))
    if op == "Pad":
        amounts = forms.pad_amounts(b, node) or [(None, None)]
        return forms.pad_fill(b, node) is not None and all(
            isinstance(n, int) for pair in amounts for n in pair
        )
    return op in ELEMENTWISE or op in ("Clip", "Concat") or (op in _ALONG_AXIS and b.opset >= 13)


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    return present(node) if op_of(node) in ELEMENTWISE | {"Concat"} else [operand(node, 0)]


def _cost(b: Builder, leaf: ir.Value, perm: Perm, region: Sequence[ir.Node]) -> int | None:
    """How many more nodes there are once `leaf` is transposed too."""
    shape = b.shape(leaf)
    if shape is None:
        return None
    if set(shape) <= {1} or b.may_alter(leaf):
        return 0
    turn = made_by(leaf, "Transpose")
    first = forms.permutation(b, turn) if turn and turn not in b.invalid else None
    if first is None or len(first) != len(perm):
        return 1 if len(shape) == len(perm) else None
    dies = not leaf.is_graph_output() and all(user in region for user in leaf.consumers())
    cancels = tuple(first[axis] for axis in perm) == tuple(range(len(perm)))
    return (not cancels) - dies


def _transposed(b: Builder, leaf: ir.Value, perm: Perm) -> ir.Value:
    shape = b.shape(leaf) or ()
    if set(shape) <= {1}:
        return leaf
    if len(shape) < len(perm):
        leaf = spelling.with_axes(b, "Unsqueeze", leaf, range(len(perm) - len(shape)))
    return b.Transpose(leaf, perm=perm)


def _in_layout(b: Builder, node: ir.Node, data: list[ir.Value], perm: Perm) -> ir.Value:
    """`node` on transposed operands: its axis `a` is now axis `place[a]`."""
    op, place = op_of(node), np.argsort(perm).tolist()
    if op in REDUCTIONS:
        return spelling.with_axes(
            b, op, data[0], [place[a] for a in forms.reduced_axes(b, node) or ()]
        )
    if op in _ALONG_AXIS:
        return b.like(node, *data, axis=place[attr(node, "axis", -1)])
    if op == "Slice":
        axes = b.constant(
            [place[axis] for axis in forms.slice_cuts(b, node) or ()], b.dtype(node.inputs[1])
        )
        return b.Slice(data[0], *node.inputs[1:3], axes, *node.inputs[4:])
    if op == "Pad":
        amounts, fill = forms.pad_amounts(b, node), forms.pad_fill(b, node)
        assert amounts is not None and fill is not None
        return spelling.pad(b, data[0], [amounts[axis] for axis in perm], fill)  # type: ignore[misc]
    return b.like(node, *data, *node.inputs[len(data) :])
