"""Times a session's first result in a new process, and a call beside onnxruntime's.

    python benchmarks/serving.py MODEL.onnx FEED.npz [MODEL.onnx FEED.npz ...] [--arch gfx942]

With --arch and no GPU, the kernels are compiled for it and run in the emulator. A start then counts
up to the session's being ready, since the emulator's own build is no part of it.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
WAYS = ("onnxruntime", "optimized", "kernels")
ROUNDS, ROUND_SECONDS = 41, 0.05


def start(way, model, feed, arch):
    """Imports count, but for torch's, which the emulator needs before anything else."""
    machine = nullcontext()
    if way == "kernels" and arch:
        sys.path.insert(0, str(ROOT))
        import torch  # noqa: F401

    began = time.perf_counter()
    if way == "kernels" and arch:
        from tests.emulator import emulated

        machine = emulated(arch)
    if way == "onnxruntime":
        from onnxruntime import InferenceSession
    else:
        from graphopt.compat import InferenceSession
    with machine:
        session = InferenceSession(
            model, providers=None if way == "kernels" else ["CPUExecutionProvider"]
        )
        if not (way == "kernels" and arch):
            session.run(None, dict(np.load(feed)))
    print(time.perf_counter() - began)


def starts(way, model, feed, arch):
    with tempfile.TemporaryDirectory() as folder:
        caches = {"GRAPHOPT_CACHE": f"{folder}/graphs", "TRITON_CACHE_DIR": f"{folder}/kernels"}
        words = [sys.executable, __file__, model, feed, "--start", way, f"--arch={arch}"]
        return [float(subprocess.check_output(words, env=os.environ | caches)) for _ in range(2)]


def call_ratio(model, feed):
    """The two take turns, and idle threads sleep, so that neither slows the other."""
    import onnxruntime

    from graphopt import compat

    options, ratios = onnxruntime.SessionOptions(), []
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [
        x.InferenceSession(model, options, ["CPUExecutionProvider"]) for x in (onnxruntime, compat)
    ]

    def seconds(session):
        began, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - began) < ROUND_SECONDS:
            session.run(None, feed)
            count += 1
        return spent / count

    for _ in range(ROUNDS):
        theirs, ours = map(seconds, sessions)
        ratios.append(ours / theirs)
    return theirs, statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--arch", default="")
    parser.add_argument("--start", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.start:
        start(given.start, *given.files, given.arch)
        return
    from graphopt.runtime.launchers.choice import has_gpu

    ways = WAYS if given.arch or has_gpu() else WAYS[:2]
    print("| Model |", *(f"Starts, {way}, s |" for way in ways), "A call, ms | Ours over that |")
    print("|---|" + "--:|" * (len(ways) + 2))
    for model, feed in zip(given.files[::2], given.files[1::2]):
        times = [
            ", ".join(f"{x:.2f}" for x in starts(way, model, feed, given.arch)) for way in ways
        ]
        seconds, ratio = call_ratio(model, dict(np.load(feed)))
        print(
            "|", " | ".join([Path(model).stem, *times, f"{seconds * 1e3:.2f}", f"{ratio:.2f}"]), "|"
        )


if __name__ == "__main__":
    main()
