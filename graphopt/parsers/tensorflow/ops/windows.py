"""Convolutions and pools. Each is wrapped in Transposes, which the layout pass then cancels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from onnx_ir import Value

from graphopt.errors import GraphoptError, UnsupportedError
from graphopt.ir.polynomial import Dim
from graphopt.parsers.tensorflow.builder import Builder, known
from graphopt.parsers.tensorflow.registry import converts

Format = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]
Padding = Literal["SAME", "VALID", "EXPLICIT"]


class Spaced(NamedTuple):
    """A note on a SpaceToBatchND, and on the convolution of one: together they may be dilated."""

    source: Value
    block: list[int]
    paddings: Value
    dilated: Callable[[Value], Value] | None = None
    """The convolution, on an input that has not been split up."""


def in_channels_first(b: Builder, x: Value, form: str, function: Callable[[Value], Value]) -> Value:
    if form.startswith("NC"):
        return function(x)
    rank = len(form)
    result = function(b.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return b.Transpose(result, perm=[0, *range(2, rank), 1])


@dataclass(frozen=True)
class _Window:
    """Its lists are by spatial axis."""

    form: str
    padding: str
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    explicit: list[tuple[int, int]]

    @staticmethod
    def of(
        form: str,
        padding: str,
        kernel: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int] = (),
        explicit: Sequence[int] = (),
    ) -> _Window:
        pairs = list(zip(explicit[::2], explicit[1::2])) or [(0, 0)] * len(form)
        steps, gaps = (
            _spatial(form, numbers or [1] * len(form), 1) for numbers in (strides, dilations)
        )
        return _Window(form, padding, list(kernel), steps, gaps, _spatial(form, pairs, (0, 0)))

    @property
    def first_axis(self) -> int:
        return 2 if self.form.startswith("NC") else 1

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations)]

    def is_flat_along(self, axis: int) -> bool:
        return len(self.kernel) == 2 and (self.kernel[axis], self.explicit[axis]) == (1, (0, 0))

    def takes(self, block: list[int]) -> bool:
        """Whether it could be dilated by `block`."""
        plain = self.padding == "VALID" and {*self.strides, *self.dilations} == {1}
        return plain and self.first_axis == 1 and len(block) == len(self.kernel)

    def without(self, axis: int) -> _Window:
        lists = (self.kernel, self.strides, self.dilations, self.explicit)
        shorter: list[Any] = [entries[:axis] + entries[axis + 1 :] for entries in lists]
        return _Window(self.form.replace("H", ""), self.padding, *shorter)

    def pads(self, sizes: Sequence[Dim | None]) -> list[int] | None:
        """None where SAME padding depends on a dynamic size."""
        pairs = []
        for size, span, stride, given in zip(sizes, self.spans, self.strides, self.explicit):
            if self.padding != "SAME":
                pairs.append(given)
            elif isinstance(size, int) or 1 in (span, stride):
                total = max(span - 1 - (size - 1 if isinstance(size, int) else 0) % stride, 0)
                pairs.append((total // 2, total - total // 2))
            else:
                return None
        return [pair[end] for end in (0, 1) for pair in pairs]


_Apply = Callable[[Value, _Window, int | None], Value]
"""Takes the input with its channels first, and the axis that the window has left out, if any."""


def _spatial(form: str, entries: Sequence[Any], neutral: Any) -> list[Any]:
    if len(entries) != len(form):
        raise GraphoptError(f"{list(entries)} does not suit the format {form}")
    if any(entry != neutral for entry, axis in zip(entries, form) if axis in "NC"):
        raise UnsupportedError("its window spans the batch or the channels")
    return [entry for entry, axis in zip(entries, form) if axis not in "NC"]


def _sizes(b: Builder, planes: Value, window: _Window) -> Sequence[Dim | None]:
    return (b.shape(planes) or [None] * len(window.form))[2:]


def _padded(
    b: Builder, planes: Value, window: _Window, *, is_pool: bool
) -> tuple[Value, dict[str, Any]]:
    """The input and attributes that give TensorFlow's padding."""
    attributes = {"strides": window.strides, "kernel_shape": window.kernel}
    if max(window.dilations) > 1:
        attributes["dilations"] = window.dilations
    if (pads := window.pads(_sizes(b, planes, window))) is not None:
        return planes, attributes | {"pads": pads}
    if is_pool and any(1 < span < stride for span, stride in zip(window.spans, window.strides)):
        raise UnsupportedError(
            "its stride exceeds its window, with SAME padding and a dynamic size"
        )
    if "dilations" not in attributes:
        return planes, attributes | {"auto_pad": "SAME_UPPER"}
    total = _same_padding(b, b.Shape(planes, start=2), window)
    before = b.Div(total, 2)
    return b.Pad(planes, b.vector(0, 0, before, 0, 0, b.Sub(total, before))), attributes


def _same_padding(b: Builder, sizes: Value, window: _Window) -> Value:
    spans = [span - 1 for span in window.spans]
    return b.Max(b.Sub(spans, b.Mod(b.Sub(sizes, 1), window.strides)), 0)


def _sweep(b: Builder, x: Value, window: _Window, apply: _Apply, *, dilates: bool) -> Value:
    """TensorFlow does a one-dimensional window in two, between an ExpandDims and a Squeeze."""
    inner, axis = b.unsqueezed_from(x) or (x, -1)
    spare: int | None = axis - window.first_axis
    if spare in (0, 1) and window.is_flat_along(spare):
        x, window = inner, window.without(spare)
    else:
        spare = None

    def swept(source: Value, how: _Window = window) -> Value:
        return in_channels_first(b, source, how.form, lambda planes: apply(planes, how, spare))

    result, note = swept(x), b.notes.get(x)
    if dilates and isinstance(note, Spaced) and not note.dilated and window.takes(note.block):
        dilated = partial(swept, how=replace(window, dilations=note.block))
        b.notes[result] = note._replace(dilated=dilated)
    return result if spare is None else b.Unsqueeze(result, [axis])


def _filter_shape(b: Builder, weights: Value) -> tuple[int, ...]:
    return known(b.static_shape(weights), "the filter's shape")


def _as_onnx_filter(b: Builder, weights: Value, spare: int | None = None) -> Value:
    weights = weights if spare is None else b.Squeeze(weights, [spare])
    rank = b.rank_of(weights)
    return b.Transpose(weights, perm=[rank - 1, rank - 2, *range(rank - 2)])


@converts("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def conv(
    b: Builder,
    x: Value,
    weights: Value,
    *,
    op: str,
    strides: Sequence[int],
    padding: Padding,
    explicit_paddings: Sequence[int] = (),
    data_format: Format | None = None,
    dilations: Sequence[int] = (),
) -> Value:
    form = data_format or ("NDHWC" if op == "Conv3D" else "NHWC")
    *kernel, depth, filters = _filter_shape(b, weights)
    channels = (b.shape(x) or [None] * len(form))[form.index("C")]
    groups = channels // depth if isinstance(channels, int) else 1
    if op == "DepthwiseConv2dNative":
        groups, weights = depth, b.Reshape(weights, [*kernel, 1, depth * filters])

    def apply(planes: Value, window: _Window, spare: int | None) -> Value:
        planes, attributes = _padded(b, planes, window, is_pool=False)
        return b.Conv(planes, _as_onnx_filter(b, weights, spare), group=groups, **attributes)

    window = _Window.of(form, padding, kernel, strides, dilations, explicit_paddings)
    return _sweep(b, x, window, apply, dilates=True)


@converts("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def conv_transpose(
    b: Builder,
    target: Value,
    weights: Value,
    x: Value,
    *,
    op: str,
    strides: Sequence[int],
    padding: Padding,
    explicit_paddings: Sequence[int] = (),
    data_format: Format | None = None,
    dilations: Sequence[int] = (),
) -> Value:
    """`target` is the shape that the forward convolution took, whose padding is here cropped."""
    form = data_format or ("NDHWC" if "3D" in op else "NHWC")
    *kernel, depth, filters = _filter_shape(b, weights)
    window = _Window.of(form, padding, kernel, strides, dilations, explicit_paddings)
    (count,) = b.static_shape(target) or (len(form),)
    places = (
        list(range(len(kernel)))
        if count == len(kernel)
        else [form.index(axis) for axis in form if axis not in "NC"]
    )
    wanted = b.Gather(b.cast(target), places)
    channels = (b[target].data or [None] * count)[form.index("C")] if count == len(form) else None
    groups = channels // depth if isinstance(channels, int) else 1
    if op.startswith("Depthwise"):
        groups, weights = depth, b.Reshape(weights, [*kernel, 1, depth * filters])

    def apply(planes: Value) -> Value:
        attributes = {"strides": window.strides, "dilations": window.dilations, "group": groups}
        crops = _constant_crops(window, _sizes(b, planes, window), b[wanted].data)
        result = b.ConvTranspose(planes, _as_onnx_filter(b, weights), **attributes, **crops or {})
        if crops is not None:
            return result
        before = b.constant([pair[0] for pair in window.explicit])
        before = b.Div(_same_padding(b, wanted, window), 2) if padding == "SAME" else before
        after = b.Sub(b.Add(wanted, before), b.Shape(result, start=2))
        return b.Pad(result, b.vector(0, 0, b.Neg(before), 0, 0, after))

    return in_channels_first(b, x, form, apply)


def _constant_crops(
    window: _Window, sizes: Sequence[Dim | None], wanted: Sequence[Dim | None] | None
) -> dict[str, list[int]] | None:
    """ConvTranspose's own attributes, if the wanted size is a constant away from its full one."""
    befores, afters, extras = [], [], []
    for axis, (size, asked) in enumerate(zip(sizes, wanted or [None] * len(sizes))):
        stride, span = window.strides[axis], window.spans[axis]
        beyond = None if size is None or asked is None else asked - (size - 1) * stride
        if not isinstance(beyond, int):
            return None
        before = (
            max(span - beyond, 0) // 2 if window.padding == "SAME" else window.explicit[axis][0]
        )
        befores.append(before)
        afters.append(max(span - beyond - before, 0))
        extras.append(max(beyond + before - span, 0))
    fits = all(extra < stride for extra, stride in zip(extras, window.strides))
    return {"pads": befores + afters, "output_padding": extras} if fits else None


@converts("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
def pool(
    b: Builder,
    x: Value,
    *,
    op: str,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    explicit_paddings: Sequence[int] = (),
    data_format: Format | None = None,
) -> Value:
    form = data_format or ("NDHWC" if "3D" in op else "NHWC")

    def apply(planes: Value, window: _Window, spare: int | None) -> Value:
        planes, attributes = _padded(b, planes, window, is_pool=True)
        return b.op("AveragePool" if op.startswith("Avg") else "MaxPool", planes, **attributes)

    window = _Window.of(form, padding, _spatial(form, ksize, 1), strides, (), explicit_paddings)
    return _sweep(b, x, window, apply, dilates=False)


@converts("MaxPoolV2")
def max_pool(
    b: Builder,
    x: Value,
    ksize: Value,
    strides: Value,
    *,
    padding: Padding,
    data_format: Format = "NHWC",
) -> Value:
    sizes, steps = b.numbers(ksize, "the window"), b.numbers(strides, "a stride")
    return pool(
        b, x, op="MaxPool", ksize=sizes, strides=steps, padding=padding, data_format=data_format
    )


@converts("ExtractImagePatches")
def patches(
    b: Builder,
    x: Value,
    *,
    ksizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: Padding,
) -> Value:
    window = _Window.of("NHWC", padding, _spatial("NHWC", ksizes, 1), strides, rates)
    if padding == "SAME":
        total = _same_padding(b, b.Shape(x, start=1, end=3), window)
        x = b.Pad(x, b.vector(0, b.Div(total, 2), 0, 0, b.Sub(total, b.Div(total, 2)), 0))
    for axis in (1, 0):
        room = b.Sub(b.size_along(x, axis + 1), window.spans[axis] - 1)
        starts = b.Unsqueeze(b.Range(0, room, window.strides[axis]), [1])
        taps = b.Range(b.constant(0), window.spans[axis], window.dilations[axis])
        x = b.Gather(x, b.Add(starts, taps), axis=axis + 1)
    x = b.Transpose(x, perm=[0, 1, 3, 2, 4, 5])
    return b.reshape(x, b.Shape(x, end=3), b.Mul(b.size_along(x, 5), math.prod(window.kernel)))
