"""Average and maximum pools."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Value

from graphopt.parsers.tensorflow.builder import GraphBuilder
from graphopt.parsers.tensorflow.ops.windows import (
    Format,
    Padding,
    Window,
    padded,
    spatial_part,
    sweep,
)
from graphopt.parsers.tensorflow.registry import converts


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
