"""A small classifier, for the tests of sessions."""

import numpy as np
import onnx

from tests.support import parse


def classifier(**weights):
    """`bias` is an input with a default."""
    model = parse(
        """(float[batch, 8] x, int64[batch] group, float[3] bias) => (float[batch, 3] scores, int64[batch] label) {
        product = MatMul(x, w) rows = Gather(table, group) both = Add(product, rows)
        same = Identity(both) scores = Add(same, bias) label = ArgMax<axis = 1, keepdims = 0>(scores) }""",
        **{"w": (8, 3), "table": (4, 3), "bias": (3,)} | weights,
    )
    onnx.helper.set_model_props(model, {"labels": "cat\ndog\nchouette é"})
    return model


def rows(batch):
    random = np.random.default_rng(batch)
    return {
        "x": random.standard_normal((batch, 8), np.float32),
        "group": random.integers(0, 4, batch),
    }
