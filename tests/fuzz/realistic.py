"""Puts graphs with real constants, and feeds with real values, through graphopt.

    python -m tests.fuzz.realistic optimizer|kernels FIRST_SEED COUNT

It uses only the public interface, so it can be run on any release.
"""

import contextlib
import inspect
import random
import sys

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unimplemented

import graphopt
from tests.fuzz.realistic_graphs import Realistic, realistic_feeds
from tests.fuzz.running import main, not_ours
from tests.support import run, runner

TOLERANCE, TIMES_THE_NOISE, NUDGES = 2e-4, 10, 6
UNCHECKED = {"check": False} if "check" in inspect.signature(graphopt.compile).parameters else {}


def differing(got, want, slack=0):
    """Marks the elements that differ. No outlier widens the tolerance of the others."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind != "f":
        return got != want
    sizes = abs(want[np.isfinite(want)])
    typical = max(float(np.median(sizes)) if sizes.size else 0, 1)
    return ~np.isclose(got, want, TOLERANCE, TOLERANCE * typical + slack, equal_nan=True)


def nudged(array, rng):
    """Moves measured and trained numbers by a few of their last bits, and leaves written ones."""
    if array.dtype != np.float32 or array.size < 4:
        return array
    moved = array * (1 + rng.integers(-3, 4, array.shape) * 2.0**-23).astype(np.float32)
    return np.where(array == array.round(), array, moved)


@not_ours()
def is_noise(model, feed, place, got, want):
    """Says whether the original moves as far when its trained weights and inputs are nudged."""
    rng, slack, moved = np.random.default_rng(0), 0, np.zeros(want.shape, bool)
    for _ in range(NUDGES):
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        for x in copy.graph.initializer:
            x.CopyFrom(numpy_helper.from_array(nudged(numpy_helper.to_array(x), rng), x.name))
        other = run(copy, {name: nudged(x, rng) for name, x in feed.items()})[place]
        moved |= differing(other, want)
        if want.dtype.kind == "f":
            slack = np.maximum(slack, TIMES_THE_NOISE * np.nan_to_num(abs(other - want), posinf=0))
    return not (differing(got, want, np.max(slack)) & ~moved).any()


@not_ours()
def is_nearer_the_truth(model, feed, place, got, want):
    """A written-out norm magnifies the rounding of a constant row's mean. A jump is never excused."""
    if want.dtype.kind != "f" or not np.allclose(got, want, TOLERANCE, 0.1, equal_nan=True):
        return False
    with contextlib.suppress(Exception):
        wide = onnx.ModelProto.FromString(model.SerializeToString())
        for x in wide.graph.initializer:
            x.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(x)), x.name))
        for cast in (x.attribute[0] for x in wide.graph.node if x.op_type == "Cast"):
            cast.i = onnx.TensorProto.DOUBLE if cast.i == onnx.TensorProto.FLOAT else cast.i
        exact = run(wide, {name: widened(x) for name, x in feed.items()}, reference=True)[place]
        ours, theirs = (np.nan_to_num(abs(x - exact), posinf=0).max() for x in (got, want))
        return ours <= 4 * theirs
    return False


def widened(array):
    return array.astype(np.float64) if array.dtype == np.float32 else array


@not_ours()
def is_disputed(model, feed, place, want):
    """The two runtimes treat NaN differently in Max, Relu, Sign and the like."""
    with contextlib.suppress(NotImplementedError):
        return differing(np.asarray(run(model, feed, reference=True)[place]), want).any()
    return False


def assert_agrees(model, candidate, seed, counts, styles):
    with not_ours():
        original = runner(model)
        feeds = [(style, x) for style, x in realistic_feeds(model, seed) if style in styles]
    for style, feed in feeds:
        try:
            with not_ours():
                wanted = original.run(None, feed)
        except Exception:
            continue
        counts["inputs"] += 1
        for place, (got, want) in enumerate(zip(candidate(feed), wanted, strict=True)):
            if not (wrong := differing(got, want)).any():
                continue
            if is_noise(model, feed, place, got, want):
                counts["differences within the original's own noise"] += 1
            elif is_nearer_the_truth(model, feed, place, got, want):
                counts["differences in which the original is the less exact"] += 1
            elif is_disputed(model, feed, place, want):
                counts["inputs on which the runtimes disagree"] += 1
            else:
                ops = " ".join(node.op_type for node in model.graph.node)
                raise AssertionError(f"{style}: {got[wrong][0]} for {want[wrong][0]} from {ops}")


@not_ours()
def graph_of(seed):
    return Realistic(seed).generate()


def check_optimizer(seed, counts):
    model, opset = graph_of(seed), random.Random(seed).choice([0, 21, 23, 23])
    opset = max(opset, model.opset_import[0].version)
    try:
        session = runner(graphopt.optimize(model, opset=opset, check=False))
    except Unimplemented:
        assert opset != model.opset_import[0].version
        counts["graphs whose types ONNX Runtime lacks in the newer opset"] += 1
        return
    styles = ("noise", "counts", "multiples", "flat", "special")
    assert_agrees(model, lambda feed: session.run(None, feed), seed, counts, styles)


def check_kernels(seed, counts):
    """A kernel's last bits are its own, so jumps are tried only on special values."""
    model = graph_of(seed)
    program = graphopt.compile(model, backend="triton", **UNCHECKED)
    names = [x.name for x in model.graph.output]
    assert_agrees(model, lambda x: list(map(program.run(x).get, names)), seed, counts, ("edges",))


if __name__ == "__main__":
    part, first, count = sys.argv[1:]
    sys.exit(bool(main(globals()[f"check_{part}"], int(first), int(count))))
