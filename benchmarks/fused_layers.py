"""Sets `--target onnxruntime` beside ONNX Runtime's transformer optimizer.

python benchmarks/fused_layers.py build/networks
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.transformers.optimizer import optimize_model

import graphopt

KINDS = {"minilm": ("bert", 12, 384), "vit": ("vit", 12, 768), "distilgpt2": ("gpt2", 12, 768)}
"""The peer must be told each model's kind, heads and width."""
ROUNDS = 31


def speeds(paths, feed):
    """Returns the speed of each of the others, where the first is 1."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]

    def seconds(session):
        began = time.perf_counter()
        session.run(None, feed)
        return time.perf_counter() - began

    rounds = [list(map(seconds, sessions)) for _ in range(ROUNDS)]
    return [statistics.median(x[0] / x[n] for x in rounds) for n in range(1, len(paths))]


def main(folder):
    for name, kind in KINDS.items():
        with tempfile.TemporaryDirectory() as scratch:
            source, theirs, ours = (
                folder / f"{name}.onnx",
                *(Path(scratch, x) for x in ("a.onnx", "b.onnx")),
            )
            optimize_model(str(source), *kind).save_model_to_file(str(theirs))
            graphopt.save(graphopt.optimize(source, target="onnxruntime"), ours)
            nodes = [
                sum(x.op_type != "Constant" for x in onnx.load(path).graph.node)
                for path in (theirs, ours)
            ]
            ratios = speeds([source, theirs, ours], dict(np.load(folder / f"{name}.0.npz")))
        print(
            f"| {name} | {nodes[0]} | {nodes[1]} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
