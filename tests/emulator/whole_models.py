"""Runs whole models on emulated GPUs, with no fallback, and prints their error beside ONNX Runtime.

    python -m tests.emulator.whole_models MODEL.onnx ... --arch gfx942,gfx1100 [--fp16]

A model's feeds are the files MODEL.*.npz, as benchmarks/networks.py writes them. The error is the
largest difference, as a share of the largest output. A language model with a cache has no such files;
it continues a prompt instead, and the tokens must be the same.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import graphopt
from graphopt.ir.ort import open_session, run_session
from tests.emulator import emulated

PROMPT, NEW_TOKENS = [504, 3575, 282, 4649, 314], 8


def largest_error(program, path, feeds):
    session, errors = open_session(path), []
    for feed in (dict(np.load(file)) for file in feeds):
        results = program.run(feed)
        for name, wanted in run_session(session, feed).items():
            errors.append(np.abs(results[name] - wanted).max() / np.abs(wanted).max())
    return float(np.max(errors))


def verdict(path, arch, fp16):
    """Whether the model passes, and the figure that says so."""
    model = graphopt.optimize(path, fp16=True, check=False) if fp16 else path
    with emulated(arch):
        program = graphopt.compile(model, backend="triton", fallback=False)
    if feeds := sorted(path.parent.glob(f"{path.stem}.*.npz")):
        error = largest_error(program, path, feeds)
        return error <= (1e-2 if fp16 else 1e-3), f"{error:.0e}"
    wanted = graphopt.compile(path, backend="onnxruntime").generate(PROMPT, NEW_TOKENS)
    same = int((program.generate(PROMPT, NEW_TOKENS) == wanted).sum())
    return same == NEW_TOKENS, f"{same} of {NEW_TOKENS} tokens"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--arch", type=lambda text: text.split(","), default=["gfx942"])
    parser.add_argument("--fp16", action="store_true")
    arguments, failures = parser.parse_args(), 0
    for path in arguments.models:
        for arch in arguments.arch:
            passes, figure = verdict(path, arch, arguments.fp16)
            failures += not passes
            print(path.stem, arch, figure, "" if passes else "FAILS", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main()))
