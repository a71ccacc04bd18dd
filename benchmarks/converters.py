"""Runs graphopt beside tf2onnx: python benchmarks/converters.py FOLDER PYTHON

PYTHON is that of an environment with tensorflow and tf2onnx. The models are written to FOLDER. A
result counts only if it gives TensorFlow's outputs.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from meter import cost_of
from onnx import helper

import graphopt
from graphopt.ir.census import census_of
from graphopt.ir.ort import open_session

MODELS = ("EfficientNetB0", "MobileNetV2", "ResNet50")
_FREEZE = """import sys, keras, numpy, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
name, stem = sys.argv[1:]
keras.utils.set_random_seed(0)
model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
image = numpy.random.uniform(0, 255, (4, 224, 224, 3)).astype("float32")
for layer in model.layers:  # Fitted statistics keep the activations of a random network alive.
    layer.momentum = 0.0
model(image, training=True)
spec = tf.TensorSpec((None, 224, 224, 3), name="x")
frozen = convert_variables_to_constants_v2(tf.function(model).get_concrete_function(spec))
open(stem + ".pb", "wb").write(frozen.graph.as_graph_def().SerializeToString())
numpy.savez(stem, x=image, y=model(image))
"""


def conversion(command: list[object], result: Path, arrays: Path) -> list[str]:
    cost, stored = cost_of(command), np.load(arrays)
    if cost is None:
        return ["fails"] * 4
    (got,) = open_session(result).run(None, {"x:0": stored["x"]})
    if np.linalg.norm(got - stored["y"]) > 1e-3 * np.linalg.norm(stored["y"]):
        return ["wrong"] * 4
    counts = census_of(graphopt.load(result)).operators
    return [str(counts.total()), str(counts["Transpose"]), f"{cost[0]:.1f}", f"{cost[1]:,.0f}"]


def compare_converters(folder: Path, python: Path) -> None:
    print("| Model | Tool | Nodes | Transposes | Seconds | Peak MB |\n|---|---" + "|--:" * 4 + "|")
    for name in MODELS:
        model, arrays = folder / f"{name}.pb", folder / f"{name}.npz"
        if not arrays.exists():
            subprocess.run(
                [python, "-c", _FREEZE, name, folder / name], check=True, capture_output=True
            )
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.onnx")
            ours = [Path(sys.executable).with_name("graphopt"), model, "-o", result]
            peer = [python, "-m", "tf2onnx.convert", "--graphdef", model, "--output", result]
            peer += ["--inputs", "x:0", "--outputs", "Identity:0", "--opset", "18"]
            tools = {"tf2onnx": peer, "graphopt": ours, "--no-check": [*ours, "--no-check"]}
            for tool, command in tools.items():
                print(
                    f"| {name} | {tool} | {' | '.join(conversion(command, result, arrays))} |",
                    flush=True,
                )


def compare_sums(count: int = 10, width: int = 1648) -> None:
    """AddN's two forms in ONNX Runtime, on one thread."""
    names = [f"x{number}" for number in range(count)]
    forms = {
        "Sum": [helper.make_node("Sum", names, ["y"])],
        "Stacked": [
            helper.make_node("Concat", names, ["joined"], axis=1),
            helper.make_node("Constant", [], ["shape"], value_ints=[0, count, width]),
            helper.make_node("Reshape", ["joined", "shape"], ["stack"]),
            helper.make_node("Constant", [], ["axis"], value_ints=[1]),
            helper.make_node("ReduceSum", ["stack", "axis"], ["y"], keepdims=0),
        ],
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ports = [helper.make_tensor_value_info(name, 1, ["rows", width]) for name in (*names, "y")]
    print(f"\n| Microseconds for {count} addends | 1 x {width} | 256 x {width} |\n|---|--:|--:|")
    for form, nodes in forms.items():
        graph = helper.make_graph(nodes, form, ports[:-1], ports[-1:])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
        session, cells = onnxruntime.InferenceSession(model.SerializeToString(), options), []
        for rows in (1, 256):
            feed = {name: np.ones((rows, width), np.float32) for name in names}
            times = timeit.repeat(partial(session.run, None, feed), number=1, repeat=200)
            cells.append(f"{np.median(times) * 1e6:,.0f}")
        print(f"| {form} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("python", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    compare_converters(arguments.folder, arguments.python)
    compare_sums()
