"""Moves outliers from a layer's input into its weights, which leaves the float results as they are.

One scale serves a whole activation, so a few large channels would cost all the others their digits.
Dividing such a channel, and multiplying the weights that read it, shares the burden. This is the
idea of SmoothQuant.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphopt import progress
from graphopt.accuracy.inputs.cases import Feed
from graphopt.inference import analyze
from graphopt.ir.building.editing import Names
from graphopt.ir.building.factory import NodeFactory
from graphopt.ir.dtypes import FLOAT
from graphopt.ir.io.extras import copy_model
from graphopt.ir.io.weights import Array, derive, dims_of
from graphopt.ir.nodes import attr, made_by, operand, optional, use_count
from graphopt.precision.quantization.layers import Layer, find_layers
from graphopt.precision.quantization.modes import Mode
from graphopt.precision.quantization.stream import Stream

_STRENGTHS = np.linspace(0, 1, 11)
_WORTH_A_NODE = 0.6
"""A Mul of its own must cut the layer's squared error to this share."""
_Factor = tuple[ir.Node, int]


def smooth(model: ir.Model, mode: Mode, feeds: Sequence[Feed]) -> None:
    original = copy_model(model)
    stream, twins = Stream(original, feeds), {x.name: x for x in original.graph.inputs}
    twins |= {x.name: x for node in original.graph for x in node.outputs}
    b = NodeFactory(model, analyze(model), Names(model))
    layers = [
        x
        for x in find_layers(model, b.facts)
        if x.node.graph is model.graph and _can_smooth(x, mode)
    ]
    for done, layer in enumerate(layers):
        progress.report("measuring activations", done, len(layers))
        factors = _factors_of(b, layer)
        if layer.is_conv and not factors:  # A Mul would break the chain of integer operators.
            continue
        inputs = [
            np.moveaxis(x, 1, -1) if layer.is_conv else x for x in stream[twins[layer.input.name]]
        ]
        scales, share = _scales(layer, [x.reshape(-1, x.shape[-1]) for x in inputs if x.size], mode)
        if not share < (1 if factors else _WORTH_A_NODE):
            continue
        b.node = layer.node
        for node, place in factors:
            _rescale(b, node, place, 1 / scales, 0 if node.op_type == "Conv" else -1)
        if not factors:
            layer.node.replace_input_with(0, b.Mul(layer.input, b.constant(1 / scales, FLOAT)))
            model.graph.insert_before(layer.node, b.new_nodes)
            b.new_nodes = []
        _rescale(b, layer.node, 1, scales, int(layer.outputs_first))


def _can_smooth(layer: Layer, mode: Mode) -> bool:
    is_own = use_count(layer.weight) == 1 and layer.node.inputs[1] is layer.weight
    is_dense = not layer.is_conv or (mode.is_static and attr(layer.node, "group", 1) == 1)
    return is_own and is_dense and layer.tensor.dtype == FLOAT


def _factors_of(b: NodeFactory, layer: Layer) -> list[_Factor]:
    """Returns the constants that can divide the input's channels at no cost, if there are such."""
    x = layer.input
    if use_count(x) == 1 and (node := made_by(x, "LeakyRelu", "Relu")):
        x = operand(node, 0)
    node = made_by(
        x, *(["Conv"] if layer.is_conv else ["LayerNormalization", "Mul", "RMSNormalization"])
    )
    if node is None or use_count(x) != 1 or use_count(layer.input) != 1:
        return []
    places = [n for n in (1, 2) if optional(node, n)]
    if node.op_type == "Mul":
        places = [int(b.facts.tensor(node.inputs[0]) is None)]
    shapes = [b.facts.tensor(node.inputs[n]) and b.shape(node.inputs[n]) for n in places]
    fits = all(shape and (layer.is_conv or shape == layer.shape[1:]) for shape in shapes)
    return [(node, place) for place in places] if fits else []


def _scales(layer: Layer, inputs: list[Array], mode: Mode) -> tuple[Array, float]:
    """Returns what to divide each channel by, and the share of the squared error that is left."""
    assert mode.activations is not None
    if not inputs:
        return np.ones(1), 1
    lows, highs = (
        np.stack([extreme(x, 0, initial=0) for x in inputs]) for extreme in (np.min, np.max)
    )
    energy = np.mean([np.square(x).mean(0) for x in inputs], 0)
    weights = abs(layer.matrix().reshape(layer.shape[0], len(energy), -1))
    peaks, norms, taps = weights.max(2), np.square(weights).sum((0, 2)), weights.shape[2]
    sizes = [_bounded(x) for x in (np.maximum(highs, -lows).max(0), peaks.max(0))]

    def squared_error(scales: Array) -> float:
        """Rounding adds noise in proportion to a step's square, on either side of the product."""
        spans = ((highs / scales).max(1) - (lows / scales).min(1)) / mode.activations.most  # type: ignore[union-attr]
        steps = (peaks * scales).max(1) / mode.weights.most
        from_input = np.square(spans).mean() * (norms * scales**2).sum()
        return float(from_input + np.square(steps).sum() * taps * (energy / scales**2).sum() / 2)

    options = [(sizes[0] ** x / sizes[1] ** min(x, 1 - x)).astype(np.float32) for x in _STRENGTHS]
    with np.errstate(all="ignore"):
        errors = np.array(list(map(squared_error, options)))
        return options[errors.argmin()], errors.min() / errors[0]


def _bounded(sizes: Array) -> Array:
    """A channel that the feeds left near 0 may be large on other inputs."""
    usual = max(float(np.median(sizes)), float(sizes.max()) / 1e4, 1e-30)
    return np.maximum(sizes / usual, 1 / 2)


def _rescale(b: NodeFactory, node: ir.Node, place: int, scales: Array, axis: int) -> None:
    value = operand(node, place)
    tensor = b.facts.tensor(value)
    assert tensor is not None
    shape = [1] * len(dims_of(tensor))
    shape[axis] = -1
    scaled = derive(lambda x: x * scales.reshape(shape), [tensor], tensor.dtype, dims_of(tensor))
    node.replace_input_with(place, b.weight(scaled, value.name))
