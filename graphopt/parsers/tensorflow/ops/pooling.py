"""Average and maximum pools."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Value

from graphopt.parsers.tensorflow.builder import GraphBuilder, Type
from graphopt.parsers.tensorflow.ops.windows import (
    Format,
    Padding,
    Window,
    padded,
    spatial_part,
    sweep,
)
from graphopt.parsers.tensorflow.registry import converts
from graphopt.parsers.tensorflow.tensors import INT64, TypeCode


@converts("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
def pool(
    b: GraphBuilder,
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

    def apply(planes: Value, window: Window, spare: int | None) -> Value:
        planes, attributes = padded(b, planes, window, is_pool=True)
        return b.op("AveragePool" if op.startswith("Avg") else "MaxPool", planes, **attributes)

    window = Window.of(form, padding, spatial_part(form, ksize, 1), strides, (), explicit_paddings)
    return sweep(b, x, window, apply, dilates=False)


@converts("MaxPoolV2")
def max_pool(
    b: GraphBuilder,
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


@converts("MaxPoolWithArgmax")
def max_pool_with_places(
    b: GraphBuilder,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    include_batch_in_index: bool = False,
    Targmax: TypeCode = INT64,
) -> list[Value]:
    """ONNX counts the places in NCHW, and TensorFlow in NHWC."""
    window, dtype = (
        Window.of("NHWC", padding, spatial_part("NHWC", ksize, 1), strides),
        b.type_of(x),
    )
    planes = b.Transpose(b.cast(x, Type.DOUBLE) if b.is_integer(x) else x, perm=[0, 3, 1, 2])
    planes, attributes = padded(b, planes, window, is_pool=True)
    largest, places = (
        b.Transpose(y, perm=[0, 2, 3, 1]) for y in b.make("MaxPool", [planes], attributes, 2)
    )
    channels, area = b.size_along(x, 3), b.Mul(b.size_along(x, 1), b.size_along(x, 2))
    pixels = b.Mod(places, area)
    if include_batch_in_index:
        images = b.Unsqueeze(b.count_to(b.size_along(x, 0)), [1, 2, 3])
        pixels = b.Add(pixels, b.Mul(images, area))
    places = b.Add(b.Mul(pixels, channels), b.count_to(channels))
    return [b.cast(largest, dtype), b.cast(places, Targmax.onnx)]
