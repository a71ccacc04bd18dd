"""The operators whose form or meaning differs between opsets.

A node is read through the accessors that hide its opset and spelled again in the new one, so one
adapter serves both directions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.composites.linear_attention import recurrence_form
from graphopt.errors import quote
from graphopt.ir.analysis import forms
from graphopt.ir.analysis.facts import Facts, all_ints
from graphopt.ir.building import spelling
from graphopt.ir.building.factory import NodeFactory, Refusal, known
from graphopt.ir.nodes import (
    attr,
    attrs,
    operand,
    optional,
    use_count,
)
from graphopt.ir.op_families import REDUCTIONS
from graphopt.ir.symbolic.polynomial import low

Adapter = Callable[[Facts, NodeFactory, ir.Node], "ir.Value | Sequence[ir.Value]"]
ADAPTERS: dict[str, tuple[tuple[int, ...], Adapter]] = {}


def _adapts(ops: str, *versions: int) -> Callable[[Adapter], Adapter]:
    """The adapter runs when the conversion crosses one of `versions`."""

    def register(adapter: Adapter) -> Adapter:
        ADAPTERS.update(dict.fromkeys(ops.split(), (versions, adapter)))
        return adapter

    return register


def _without(node: ir.Node, *names: str) -> dict[str, Any]:
    return {name: value for name, value in attrs(node).items() if name not in names}


@_adapts("ReduceSum Squeeze Unsqueeze", 11, 13)
@_adapts(" ".join(REDUCTIONS - {"ReduceSum"}), 11, 18)
def _axes(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    x, axes = operand(node, 0), known(forms.int_list(old, node, "axes", 1), "the axes")
    rest = _without(node, "axes", "noop_with_empty_axes")
    if not axes:
        if attr(node, "noop_with_empty_axes", 0):
            raise Refusal("it reduces over no axis")
        return b.op(node.op_type, x, **rest)
    if b.opset < 11 and min(axes) < 0:
        rank = known(old.rank(node.outputs[0] if node.op_type == "Unsqueeze" else x), "the rank")
        axes = tuple(axis % rank for axis in axes)
    return spelling.with_axes(b, node.op_type, x, axes, **rest)


@_adapts("Split", 13, 18)
def _split(old: Facts, b: NodeFactory, node: ir.Node) -> Sequence[ir.Value]:
    x, axis, count = operand(node, 0), attr(node, "axis", 0), len(node.outputs)
    if b.opset < 11 and axis < 0:
        axis += known(old.rank(x), "the rank")
    if b.opset >= 13 and optional(node, 1) is not None:
        return b.make("Split", node.inputs, {"axis": axis}, outputs=count)
    if b.opset >= 13 and old.opset < 18 and not attr(node, "split"):
        return b.make(
            "Split",
            [x],
            {"axis": axis, "num_outputs": count if b.opset >= 18 else None},
            outputs=count,
        )
    return spelling.split(b, x, axis, known(all_ints(forms.split_sizes(old, node)), "the sizes"))


@_adapts("Slice", 10)
def _slice(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    cuts = {
        axis: known(all_ints(cut), "a bound")
        for axis, cut in known(forms.slice_cuts(old, node), "a bound").items()
    }
    if b.opset < 10 and any(step != 1 for *_, step in cuts.values()):
        raise Refusal("it has no steps there")
    return spelling.slice_(b, operand(node, 0), cuts)  # type: ignore[arg-type]


@_adapts("Pad", 11)
def _pad(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    amounts = [
        known(all_ints(pair), "the padding")
        for pair in known(forms.pad_amounts(old, node), "the padding")
    ]
    mode = attr(node, "mode", "constant")
    fill = known(forms.pad_fill(old, node), "the fill") if mode == "constant" else 0
    known(old.dtype(node.inputs[0]), "the type")
    result = spelling.pad(b, operand(node, 0), amounts, fill)  # type: ignore[arg-type]
    b.new_nodes[-1].attributes.add(ir.AttrString("mode", mode))
    return result


@_adapts("Clip", 11)
def _clip(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    known(old.dtype(node.inputs[0]), "the type")
    least, most = (
        attr(node, name)
        if optional(node, index) is None
        else known(old.scalar(node.inputs[index]), "a bound")
        for index, name in ((1, "min"), (2, "max"))
    )
    if least is not None and most is not None:
        least = min(least, most)  # The same result, and the old form refuses crossed bounds.
    return spelling.clip(b, operand(node, 0), least, most)


@_adapts("Max Mean Min Sum", 8)
def _variadic(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    shapes = set(map(old.shape, node.inputs))
    if b.opset < 8 and node.inputs[1:] and (len(shapes) > 1 or None in shapes):
        raise Refusal("it does not broadcast there")
    return b.like(node, *node.inputs)


@_adapts("TopK", 10)
def _top_k(old: Facts, b: NodeFactory, node: ir.Node) -> Sequence[ir.Value]:
    if b.opset >= 10:
        return b.make(
            "TopK", [node.inputs[0], b.constant([attr(node, "k")])], _without(node, "k"), outputs=2
        )
    if not attr(node, "largest", 1):
        raise Refusal("it finds only the largest there")
    count = known(old.ints(node.inputs[1]), "k")[0]
    return b.make("TopK", node.inputs[:1], {"k": count, "axis": attr(node, "axis", -1)}, outputs=2)


@_adapts("Dropout", 12)
def _dropout(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    if optional(node, 2) is not None or any(map(use_count, node.outputs[1:])):
        raise Refusal("its training mode and its mask differ there")
    return b.Identity(node.inputs[0])


@_adapts("Hardmax LogSoftmax Softmax", 13)
def _softmax(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    x, op = operand(node, 0), node.op_type
    if attr(node, "axis") == -1:
        return b.like(node, x)
    if b.opset >= 13:
        axes = forms.softmax_axes(old, node) or ()
        if len(axes) == 1:
            return b.op(op, x, axis=axes[0])
        # Without `allowzero`, a size of 0 would copy another, or one that the flat form lacks.
        if b.opset == 13 and not all(low(size) > 0 for size in (old.shape(x) or (0, 0))[1:]):
            return _written_softmax(b, op, x, known(axes or None, "the rank"))
        flat = b.op(op, b.Flatten(x, axis=attr(node, "axis", 1)), axis=1)
        return b.Reshape(flat, b.Shape(x), allowzero=1 if b.opset >= 14 else None)
    (axis,), last = (
        known(forms.softmax_axes(old, node), "the rank"),
        known(old.rank(x), "the rank") - 1,
    )
    swap = [{axis: last, last: axis}.get(index, index) for index in range(last + 1)]
    return b.Transpose(b.op(op, b.Transpose(x, perm=swap), axis=last), perm=swap)


def _written_softmax(b: NodeFactory, op: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    if op == "Hardmax":
        raise Refusal("over several axes of dynamic size, it needs opset 14")
    shifted = b.Sub(x, spelling.with_axes(b, "ReduceMax", x, axes))
    total = spelling.with_axes(b, "ReduceSum", powers := b.Exp(shifted), axes)
    return b.Div(powers, total) if op == "Softmax" else b.Sub(shifted, b.Log(total))


@_adapts("Resize", 10, 11, 13)
@_adapts("Upsample", 9, 10)
def _resize(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    x, inputs = operand(node, 0), forms.resize_inputs(old, node)
    scales, options = forms.resize_scales(old, node), _without(node, "scales")
    given = inputs.scales or (b.constant(scales, ir.DataType.FLOAT) if scales else None)
    nearest = options.get("mode", "nearest") == "nearest"
    if old.opset < 11 or node.op_type == "Upsample":
        if b.opset < 11:
            if b.opset < 9:
                return b.Upsample(x, scales=known(scales, "the scales"), **options)
            return b.op("Resize" if b.opset == 10 else "Upsample", x, given, **options)
        options["coordinate_transformation_mode"] = "asymmetric"
        if nearest and node.op_type == "Resize" and min(known(scales, "the scales")) < 1:
            if max(scales or ()) > 1:
                raise Refusal("it rounds up on some axes and down on others")
            options["nearest_mode"] = "ceil"
        elif nearest:
            options["nearest_mode"] = "floor"
    elif b.opset < 11:
        raise Refusal("it has no coordinate modes there")
    if b.opset >= 13 and inputs.coordinates == "tf_half_pixel_for_nn":
        raise Refusal("its coordinate mode does not exist there")
    absent = b.constant([], ir.DataType.FLOAT) if b.opset < 13 else None
    return b.Resize(x, inputs.roi or absent, given or absent, inputs.sizes, **options)


@_adapts("Scatter", 11)
def _scatter(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    return b.ScatterElements(*node.inputs, **attrs(node))


@_adapts("ScatterElements ScatterND", 16, 18, 29)
def _scatter_reduction(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    reduction = attr(node, "reduction", "none")
    if b.opset < {"add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}.get(reduction, 0):
        raise Refusal(f"it has no reduction {quote(reduction)} there")
    return b.like(node, *node.inputs, reduction=None if reduction == "none" else reduction)


@_adapts("HammingWindow", 29)
def _hamming_window(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    """Opset 29 made the coefficients attributes, and gave them other defaults."""
    before = {"alpha": float(np.float32(25 / 46)), "beta": float(np.float32(21 / 46))}
    if b.opset >= 29:
        return b.like(node, *node.inputs, **before)
    if any(attr(node, name) != value for name, value in before.items()):
        raise Refusal("it has other coefficients there")
    return b.like(node, *node.inputs, alpha=None, beta=None)


@_adapts("Gemm", 11)
def _gemm(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    bias = optional(node, 2) or b.constant(0, known(old.dtype(node.outputs[0]), "the type"))
    return b.like(node, *node.inputs[:2], bias)


@_adapts("BatchNormalization", 9, 14)
def _batch_norm(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    if len(node.outputs) > 1 or attr(node, "training_mode", 0) or not attr(node, "spatial", 1):
        raise Refusal("its training and non-spatial modes differ there")
    return b.like(node, *node.inputs, training_mode=None, spatial=None)


@_adapts("RoiAlign", 16)
def _roi_align(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    name, original = "coordinate_transformation_mode", "output_half_pixel"
    if b.opset < 16 and attr(node, name) != original:
        raise Refusal("it has no half-pixel mode there")
    return b.like(node, *node.inputs, **{name: original if b.opset >= 16 else None})


@_adapts("GridSample", 20)
def _grid_sample(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    if b.opset < 20 and old.rank(node.inputs[0]) != 4:
        raise Refusal("it takes only images there")
    mode = attr(node, "mode", "linear").removeprefix("bi")
    return b.like(
        node, *node.inputs, mode=mode if b.opset >= 20 or mode == "nearest" else f"bi{mode}"
    )


@_adapts("DFT", 20)
def _dft(old: Facts, b: NodeFactory, node: ir.Node) -> ir.Value:
    x, length = node.inputs[0], optional(node, 1)
    if b.opset >= 20:
        return b.like(node, x, length, b.constant(attr(node, "axis", 1)), axis=None)
    axis = -2 if optional(node, 2) is None else known(old.ints(node.inputs[2]), "the axis")[0]
    return b.like(node, x, length, axis=axis)


@_adapts("LinearAttention", 29)
def _linear_attention(old: Facts, b: NodeFactory, node: ir.Node) -> Sequence[ir.Value]:
    """Before opset 29, each value head has query and key heads of its own."""
    inputs, rest = list(node.inputs), _without(node, "v_num_heads")
    if heads := attr(node, "v_num_heads", 0):
        form = known(recurrence_form(old, node), "the size of a head")
        for index in (0, 1):
            apart = b.Reshape(inputs[index], b.constant([0, 0, form.key_heads, 1, form.depth]))
            repeated = b.Expand(apart, b.constant([heads // form.key_heads, 1]))
            inputs[index] = b.Reshape(repeated, b.constant([0, 0, heads * form.depth]))
        rest |= {"q_num_heads": heads, "kv_num_heads": heads}
    return b.make(node.op_type, inputs, rest, outputs=len(node.outputs))
