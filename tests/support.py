"""Writing small graphs as text, and running them on a runtime that does not optimize."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "models"
MAX = 2**63 - 1
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0]


def parse(text, opset=18, domains="", **weights):
    """A model from ONNX text. Each keyword is an initializer: an array, or a shape to fill."""
    header = f'<ir_version: 10, opset_import: ["": {opset}{domains}]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    rng = np.random.default_rng(len(text))
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = rng.uniform(0.25, 1, value).astype(np.float32)
            value *= 1 if name.startswith("var") else rng.choice(np.float32([-1, 1]), value.shape)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def operators(model):
    """The operators in order, nested ones included, as one string."""

    def walk(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from walk(attribute.g)

    return " ".join(op for op in walk(model.graph) if op != "Constant")


def runner(model, reference=False):
    if reference:
        return ReferenceEvaluator(model)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(model, feed, reference=False):
    return runner(model, reference).run(None, feed)


def make_feed(model, sizes, seed=0, special=False):
    """Random inputs. `sizes` gives the dynamic dims their values, in order of appearance."""
    rng, supply, named, feed = np.random.default_rng(seed), itertools.cycle(sizes), {}, {}
    defaults = {tensor.name for tensor in model.graph.initializer}

    def size(dim):
        if dim.HasField("dim_value"):
            return dim.dim_value
        if dim.dim_param and dim.dim_param not in named:
            named[dim.dim_param] = next(supply)
        return named[dim.dim_param] if dim.dim_param else next(supply)

    for value in (value for value in model.graph.input if value.name not in defaults):
        kind = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = [size(dim) for dim in kind.shape.dim]
        if dtype.kind == "b":
            array = rng.random(shape) < 0.5
        elif dtype.kind in "iu":
            array = rng.integers(-3 * (dtype.kind == "i"), 4, shape)
        else:
            array = np.array(rng.standard_normal(shape))
            if special:
                array.flat[: len(SPECIAL)] = SPECIAL[: array.size]
        feed[value.name] = np.asarray(array).astype(dtype)
    return feed


def feeds_for(model, special=False):
    """Dynamic dims take distinct values, equal ones, 1 and 0."""
    choices = [(3, 4, 5, 6), (4,), (1,), (1, 3), (2, 1), (0,), (0, 2), (2, 0)]
    feeds = [make_feed(model, sizes, seed) for seed, sizes in enumerate(choices)]
    return [*feeds, make_feed(model, (5,), special=True)] if special else feeds


def assert_same(got, want, exact=False, tolerance=2e-5):
    if isinstance(want, list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair, exact, tolerance)
        return
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind != "f" or exact:
        np.testing.assert_array_equal(got, want)
        if want.dtype.kind == "f":
            np.testing.assert_array_equal(*(np.signbit(a) & ~np.isnan(a) for a in (got, want)))
        return
    tolerance = 1e-2 if want.dtype == np.float16 else tolerance
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * min(scale, 1e4))


def assert_equivalent(before, after, feeds=None, exact=False, reference=False):
    """The two agree on every feed that the first accepts."""
    old, new, accepted = runner(before, reference), runner(after, reference), 0
    for feed in feeds or feeds_for(before, special=exact):
        try:
            want = old.run(None, feed)
        except Exception:
            continue
        accepted += 1
        assert_same(new.run(None, feed), want, exact)
    assert accepted, "the original ran on no feed"
