"""LSTM, GRU and RNN, against ONNX Runtime's."""

import numpy as np
import pytest

import graphopt
from tests.lowering.support import assert_kernels_agree, kinds, programs_of
from tests.support import assert_same, make_feed, parse, run

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = ', direction = "bidirectional"'


def layer(op, size, how="", extras="", inputs="", kind="float", x="T, B, 5"):
    passes, random = 1 + (BOTH in how), np.random.default_rng(size)
    rows, dtype = GATES[op] * size, np.float16 if kind == "float16" else np.float32
    shapes = {"w": (rows, 5), "r": (rows, size), "b": (2 * rows,), "p": (3 * size,)}
    weights = {
        name: (random.standard_normal((passes, *shape)) / shape[-1] ** 0.5).astype(dtype)
        for name, shape in shapes.items()
    }
    outputs = "y, h, c" if op == "LSTM" else "y, h"
    node = f"{outputs} = {op}<hidden_size = {size}{how}>(x, w, r{extras})"
    return parse(f"({kind}[{x}] x{inputs}) => ({outputs}) {{ {node} }}", **weights)


@pytest.mark.parametrize(
    "model",
    [
        layer("LSTM", 6, BOTH, ", b"),
        layer("LSTM", 1, ', direction = "reverse", input_forget = 1, clip = 0.5'),
        layer("LSTM", 130, "", ', b, "", h0, c0, p', ", float[1, B, 130] h0, float[1, B, 130] c0"),
        layer("LSTM", 8, ', activations = ["HardSigmoid", "Softsign", "Relu"], activation_alpha = [0.3], activation_beta = [0.4]'),
        layer("GRU", 16, BOTH + ", linear_before_reset = 1", ", b", kind="float16"),
        layer("GRU", 7, ", clip = 0.7", ', b, "", h0', ", float[1, B, 7] h0"),
        layer("GRU", 150, BOTH, ", b"),
        layer("RNN", 9, BOTH + ', activations = ["Relu", "Tanh"]', ", b"),
    ],
)  # fmt: skip
def test_a_layer_gives_onnx_runtimes_results(model):
    assert_kernels_agree(model, (3, 2), (1, 1), (9, 3))


@pytest.mark.parametrize("op", GATES)
def test_each_sequence_ends_at_its_own_length(op):
    model = layer(op, 4, BOTH, ", b, lengths, h0", ", int32[B] lengths, float[2, B, 4] h0")
    feed = make_feed(model, (5, 4)) | {"lengths": np.int32([5, 0, 1, 3])}
    for program in programs_of(model):
        assert_same(list(program.run(feed).values()), run(model, feed))
        with pytest.raises(graphopt.BoundsError, match="length"):
            program.run(feed | {"lengths": np.int32([5, 6, 1, 3])})


def test_the_batch_may_come_first():
    assert_kernels_agree(
        layer("LSTM", 4, ", layout = 1", ", b", x="B, T, 5"), (2, 3), reference=True
    )


def test_a_layer_is_one_product_and_one_launch_for_all_its_steps():
    assert kinds(layer("LSTM", 96, BOTH, ", b")) == "gemm recurrent"


def test_an_activation_whose_default_is_disputed_falls_back():
    model = layer("GRU", 4, ', activations = ["HardSigmoid", "Tanh"]')
    assert assert_kernels_agree(model, (3, 2), fallback=True).fallbacks == {"GRU": 1}
