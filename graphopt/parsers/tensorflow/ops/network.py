"""Products, biases, norms and softmaxes."""

from __future__ import annotations

from onnx_ir import Value

from graphopt.parsers.tensorflow.builder import GraphBuilder
from graphopt.parsers.tensorflow.ops.windows import Format, in_channels_first
from graphopt.parsers.tensorflow.registry import converts
from graphopt.parsers.tensorflow.tensors import (
    TypeCode,
)


def _swapped(b: GraphBuilder, x: Value, rank: int) -> Value:
    return b.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


@converts("MatMul")
def matmul(
    b: GraphBuilder, x: Value, y: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    product = b.MatMul(
        _swapped(b, x, 2) if transpose_a else x, _swapped(b, y, 2) if transpose_b else y
    )
    return product if b.rank(product) else b.assume(product, b.dtype(product), (None, None))


@converts("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    b: GraphBuilder,
    x: Value,
    y: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    Tout: TypeCode | None = None,
) -> Value:
    x, y = (b.cast(value, Tout.onnx) if Tout else value for value in (x, y))
    x, y = (_swapped(b, v, b.rank_of(v)) if flip else v for v, flip in ((x, adj_x), (y, adj_y)))
    return b.MatMul(x, y)


@converts("Einsum")
def einsum(b: GraphBuilder, *operands: Value, equation: str) -> Value:
    return b.Einsum(*operands, equation=equation)


@converts("BiasAdd", "BiasAddV1")
def bias_add(b: GraphBuilder, x: Value, bias: Value, *, data_format: Format = "NHWC") -> Value:
    if data_format.startswith("NC") and b.rank_of(x) > 2:
        bias = b.Unsqueeze(bias, range(1, b.rank_of(x) - 1))
    return b.Add(x, bias)


@converts("Softmax", "LogSoftmax")
def softmax(b: GraphBuilder, x: Value, *, op: str) -> Value:
    return b.op(op, x, axis=-1)


@converts("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(b: GraphBuilder, logits: Value, labels: Value, *, op: str) -> Value:
    surprise = b.Neg(b.LogSoftmax(logits, axis=-1))
    if op.startswith("Sparse"):
        return b.GatherND(surprise, b.Unsqueeze(b.cast(labels), [1]), batch_dims=1)
    return b.ReduceSum(b.Mul(surprise, labels), [1], keepdims=0)


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    b: GraphBuilder,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-4,
    data_format: Format = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: float = 1.0,
) -> Value:
    """With `is_training`, the statistics are the batch's own."""

    def normalised(planes: Value) -> Value:
        planes, statistics = b.cast(planes, b.type_of(scale)), [mean, variance]
        if is_training:
            axes = [0, *range(2, len(data_format))]
            center = b.ReduceMean(planes, axes)
            gap = b.Sub(planes, center)
            statistics = [b.Reshape(v, [-1]) for v in (center, b.ReduceMean(b.Mul(gap, gap), axes))]
        result = b.BatchNormalization(planes, scale, offset, *statistics, epsilon=epsilon)
        return b.cast(result, b.type_of(x))

    return in_channels_first(b, x, data_format, normalised)


@converts("LRN")
def local_response_norm(
    b: GraphBuilder,
    x: Value,
    *,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Value:
    """ONNX divides alpha by the window's size."""
    size = 2 * depth_radius + 1
    settings = {"size": size, "alpha": alpha * size, "beta": beta, "bias": bias}
    return in_channels_first(b, x, "NHWC", lambda planes: b.LRN(planes, **settings))


@converts("LSTMBlockCell")
def lstm_cell(
    b: GraphBuilder,
    x: Value,
    cell: Value,
    hidden: Value,
    weights: Value,
    input_peephole: Value,
    forget_peephole: Value,
    output_peephole: Value,
    bias: Value,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Value]:
    def gate(total: Value, state: Value, peephole: Value) -> Value:
        return b.Sigmoid(b.Add(total, b.Mul(state, peephole)) if use_peephole else total)

    totals = b.Add(b.MatMul(b.Concat(x, hidden, axis=1), weights), bias)
    enter, candidate, forget, leave = b.make("Split", [totals], {"axis": 1, "num_outputs": 4}, 4)
    enter, candidate = gate(enter, cell, input_peephole), b.Tanh(candidate)
    forget = gate(b.Add(forget, forget_bias), cell, forget_peephole)
    cell = b.Add(b.Mul(candidate, enter), b.Mul(cell, forget))
    cell = b.Clip(cell, -cell_clip, cell_clip) if cell_clip > 0 else cell
    leave, squashed = gate(leave, cell, output_peephole), b.Tanh(cell)
    return [enter, cell, forget, leave, candidate, squashed, b.Mul(squashed, leave)]


@converts("GRUBlockCell")
def gru_cell(
    b: GraphBuilder,
    x: Value,
    hidden: Value,
    gate_weights: Value,
    weights: Value,
    gate_bias: Value,
    bias: Value,
) -> list[Value]:
    gates = b.Sigmoid(b.Add(b.MatMul(b.Concat(x, hidden, axis=1), gate_weights), gate_bias))
    reset, update = b.make("Split", [gates], {"axis": 1, "num_outputs": 2}, 2)
    candidate = b.Tanh(b.Add(b.MatMul(b.Concat(x, b.Mul(hidden, reset), axis=1), weights), bias))
    return [reset, update, candidate, b.Add(b.Mul(update, b.Sub(hidden, candidate)), candidate)]
