import numpy as np
import onnx
import pytest

import graphopt
from graphopt import backend
from tests.support import parse

MODEL = parse(
    "(float[N] x, float[N] v) => (float[N] s, float[N] d) { s = Add(x, v) d = Sub(x, v) }"
)
X, V = np.float32([3, 4]), np.float32([1, 1])


@pytest.mark.parametrize("options", [{}, {"backend": "triton"}])
def test_a_model_runs_on_a_list_or_a_dict(options):
    prepared = backend.prepare(MODEL, **options)
    assert [output.tolist() for output in prepared.run([X, V])] == [[4, 5], [2, 3]]
    assert prepared.run({"v": V, "x": X})["d"].tolist() == [2, 3]
    assert backend.run_model(MODEL, (X, V), **options)[0].tolist() == [4, 5]


@pytest.mark.parametrize("options", [{}, {"backend": "triton"}])
def test_a_node_runs(options):
    node = onnx.helper.make_node("Concat", ["a", "b"], ["c"], axis=0)
    assert backend.run_node(node, [X, V], **options)[0].tolist() == [3, 4, 1, 1]


def test_what_cannot_run_is_said():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    search = parse("(float[N] x) => (y) { y = Unique(x) }")
    assert backend.is_compatible(search)
    assert not backend.is_compatible(search, backend="triton", fallback=False)
    with pytest.raises(graphopt.GraphoptError, match="1 inputs are given, but the model takes 2"):
        backend.prepare(MODEL).run(X)
