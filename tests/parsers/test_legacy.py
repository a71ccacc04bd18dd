"""A model from before opset 7 is upgraded as it is read. No runtime runs one, so NumPy is the judge."""

import numpy as np
import onnx
import pytest

import graphopt
from tests.support import assert_same, parse, run

X = np.random.default_rng(0).standard_normal((3, 3, 3, 3)).astype(np.float32)
V = np.float32([10, -20, 30])
BY_CHANNEL = V[:, None, None]


def legacy(nodes, opset, x="float[N, 3, 3, 3] x"):
    constants = {"v": V, "two": np.float32(2), "one": np.float32(1), "cuts": np.float32([1, 2])}
    model = parse(f"({x}) => (y) {{ {nodes} }}", opset, **constants)
    model.ir_version = 3
    for weight in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, 1, weight.dims))
    return model


@pytest.mark.parametrize(
    ("nodes", "opset", "want"),
    [
        ("y = Add<broadcast = 1, axis = 0>(x, v)", 6, X + V[:, None, None, None]),
        ("y = Mul<broadcast = 1, axis = 1, consumed_inputs = [0]>(x, v)", 1, X * BY_CHANNEL),
        ("y = Sub<broadcast = 1>(x, v)", 6, X - V),
        ("y = Less<broadcast = 1, axis = 2>(x, v)", 1, np.less(X, V[:, None])),
        ("y = Div<broadcast = 1, axis = 1>(x, two)", 6, X / 2),
        ("y = PRelu(x, v)", 6, np.where(X < 0, X * BY_CHANNEL, X)),
        ("y = Reshape<shape = [0, -1]>(x)", 4, X.reshape(3, -1)),
        ("y = Concat(x, x)", 3, np.concatenate([X, X], 1)),
        ('y = Cast<to = "INT32">(x)', 5, X.astype(np.int32)),
        ("y = Tile(x, two, one)", 5, np.tile(X, (1, 2, 1, 1))),
        ("z, y = Split<axis = 1>(x, cuts)", 1, X[:, 1:]),
        ("y = Pad<paddings = [0, 0, 0, 1, 0, 0, 0, 0]>(x)", 1, np.pad(X, [(0, 0)] * 3 + [(1, 0)])),
        ("y = Upsample<height_scale = 2.0, width_scale = 1.0>(x)", 6, X.repeat(2, 2)),
        ("y = Clip<max = 0.5>(x)", 1, np.minimum(X, 0.5)),
        ("y = Selu(x)", 5, 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
        ("y = GlobalLpPool<p = 1.0>(x)", 1, abs(X).sum((2, 3), keepdims=True)),
        ("y = Dropout<is_test = 1>(x)", 6, X),
    ],
)
def test_the_old_meaning_is_kept(nodes, opset, want):
    result = graphopt.optimize(legacy(nodes, opset), check=False)
    assert result.opset_import[0].version == 7
    assert_same(run(result, {"x": X}), [want])


def test_an_operand_is_aligned_with_one_of_unknown_rank():
    model = legacy("y = Add<broadcast = 1, axis = 1>(x, v)", 6, "float[] x")
    assert_same(run(graphopt.optimize(model, check=False), {"x": X}), [X + BY_CHANNEL])


def test_an_upgraded_file_is_checked(tmp_path, caplog):
    onnx.save(legacy("y = Add<broadcast = 1, axis = 1>(x, v)", 6), path := tmp_path / "old.onnx")
    graphopt.optimize(path, opset=13)
    assert "unchecked" not in caplog.text


def test_kernels_broadcast_as_the_old_opset_does(compiled):
    program = graphopt.compile(
        legacy("y = Add<broadcast = 1, axis = 1>(x, v)", 6), backend="triton"
    )
    assert_same(program.run({"x": X})["y"], X + BY_CHANNEL)


def test_what_no_later_opset_has_is_refused_by_name():
    with pytest.raises(graphopt.UnsupportedError, match=r"GlobalLpPool node .* only whole powers"):
        graphopt.optimize(legacy("y = GlobalLpPool<p = 1.5>(x)", 1))
