"""Each converter against TensorFlow's own results, which make_fixtures.py has stored."""

import io
import zipfile
from collections import Counter

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.ir.io.serialize import to_proto
from graphopt.parsers.tensorflow import reader  # noqa: F401
from graphopt.parsers.tensorflow.registry import CONVERTERS
from graphopt.parsers.tensorflow.schema import message
from tests.lowering.support import kinds
from tests.support import ROOT, assert_same, operators, run

ARCHIVE = zipfile.ZipFile(io.BytesIO((ROOT / "tests/fixtures/tensorflow/graphs.zip").read_bytes()))
NAMES = [name.removesuffix(".pb") for name in ARCHIVE.namelist() if name.endswith(".pb")]


class Case:
    def __init__(self, name, folder):
        self.path, arrays = (
            ARCHIVE.extract(f"{name}.pb", folder),
            np.load(io.BytesIO(ARCHIVE.read(f"{name}.npz"))),
        )
        self.feed, self.wanted = (
            {n: arrays[n] for n in arrays if n[0] == letter} for letter in "xy"
        )

    def optimized(self, *, static=False, **options):
        shapes = {name: value.shape for name, value in self.feed.items()} if static else None
        return to_proto(
            graphopt.optimize(
                self.path, check=False, outputs=self.wanted, input_shapes=shapes, **options
            )
        )

    def assert_right(self, model):
        for name, got in zip(self.wanted, run(model, self.feed), strict=True):
            try:
                assert_same(got, self.wanted[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None


@pytest.mark.parametrize("name", NAMES)
def test_results_are_tensorflows(name, tmp_path):
    case = Case(name, tmp_path)
    case.assert_right(to_proto(graphopt.load(case.path, outputs=case.wanted)))
    for static in (False, True):
        model = case.optimized(static=static)
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        assert [opset.domain for opset in model.opset_import] == [""]
        case.assert_right(model)


def test_every_converter_is_in_some_graph():
    graphs = [message("Graph").FromString(ARCHIVE.read(f"{name}.pb")) for name in NAMES]
    saved = [path.read_bytes() for path in (ROOT / "tests/fixtures").glob("tensorflow/*/*.pb")]
    with zipfile.ZipFile(ROOT / "tests/fixtures/tensorflow/saved.zip") as archive:
        saved += [archive.read(name) for name in archive.namelist() if name.endswith(".pb")]
    graphs += [message("SavedModel").FromString(x).meta_graphs[0].graph_def for x in saved]
    bodies = [graph.node for graph in graphs] + [
        f.node_def for graph in graphs for f in graph.library.function
    ]
    assert CONVERTERS.keys() - {node.op for body in bodies for node in body} == set()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cnn", {"Transpose": 1, "Conv": 3, "ConvTranspose": 1, "Pad": 0, "Shape": 0}),
        ("audio", {"Transpose": 1, "Conv": 2, "Reshape": 0, "Squeeze": 0, "Pad": 0, "Add": 0}),
        ("layer-norm", {"Transpose": 4, "LayerNormalization": 1}),
        ("lstm", {"LSTM": 3, "Loop": 0}),
        ("lstm-lowered", {"LSTM": 3, "Loop": 0}),
        ("gru", {"GRU": 2, "RNN": 1, "Loop": 0}),
        ("gru-lowered", {"GRU": 2, "RNN": 1, "Loop": 0}),
        ("addn-6-float32", {"ReduceSum": 1, "Add": 0}),
    ],
)
def test_what_is_left(name, expected, tmp_path):
    counts = Counter(operators(Case(name, tmp_path).optimized()).split())
    assert {op: counts[op] for op in expected} == expected


def test_a_split_up_convolution_is_one_dilated_convolution(tmp_path):
    case = Case("conv-SAME", tmp_path)
    model = to_proto(graphopt.optimize(case.path, outputs=["y6"], feed=case.feed))
    assert operators(model) == "Transpose Conv Transpose"


@pytest.mark.parametrize(
    "name", ["cnn", "audio", "lstm", "addn-6-float32", "addn-6-int32", "addn-slices"]
)
def test_converted_graphs_run_on_kernels_alone(name, tmp_path):
    case = Case(name, tmp_path)
    model = graphopt.load(case.path, outputs=case.wanted)
    results = graphopt.compile(model, backend="triton", fallback=False).run(case.feed)
    assert_same(list(results.values()), list(case.wanted.values()))


def test_sorted_segment_sums_become_bags(tmp_path):
    case = Case("segments", tmp_path)
    model = graphopt.load(case.path, outputs=case.wanted)
    results = graphopt.compile(model, backend="triton").run(case.feed)
    assert_same(list(results.values()), list(case.wanted.values()))
    assert "embedding" in kinds(to_proto(model))
