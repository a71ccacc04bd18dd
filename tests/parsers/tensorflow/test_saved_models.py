"""SavedModels against TensorFlow's own results, which make_saved_models.py has stored."""

import io
import zipfile
from collections import Counter

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.ir.io.serialize import to_proto
from graphopt.parsers.tensorflow.schema import message
from tests.support import ROOT, assert_same, operators, runner

ARCHIVE = zipfile.ZipFile(io.BytesIO((ROOT / "tests/fixtures/tensorflow/saved.zip").read_bytes()))
NAMES = [name.removesuffix(".npz") for name in ARCHIVE.namelist() if name.endswith(".npz")]


def extracted(name, folder):
    ARCHIVE.extractall(folder, [x for x in ARCHIVE.namelist() if x.startswith(f"{name}/")])
    return folder / name


def assert_tensorflows(name, model):
    proto, stored = to_proto(model), np.load(io.BytesIO(ARCHIVE.read(f"{name}.npz")))
    onnx.checker.check_model(proto, full_check=True)
    arrays = {key: x.astype(object) if x.dtype.kind == "U" else x for key, x in stored.items()}
    session = runner(proto)
    for run in sorted({key.partition("/")[0] for key in arrays}):
        feed = {port.name: arrays[f"{run}/{port.name}"] for port in proto.graph.input}
        wanted = [arrays[f"{run}/{port.name}"] for port in proto.graph.output]
        assert_same(session.run(None, feed), wanted)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "statistics"])
def test_results_are_tensorflows(name, tmp_path):
    assert_tensorflows(name, graphopt.optimize(extracted(name, tmp_path), check=False))


def test_rows_are_padded_in_an_old_opset(tmp_path):
    model = graphopt.optimize(extracted("ragged", tmp_path), outputs=["y00"], opset=11, check=False)
    assert_tensorflows("ragged", model)


def test_recurrent_layers_saved_with_dropout_are_fused(tmp_path):
    model = to_proto(graphopt.optimize(extracted("dropout", tmp_path), check=False))
    counts = Counter(operators(model).split())
    assert [counts[op] for op in ("LSTM", "GRU", "RNN", "Loop")] == [1, 2, 1, 0]


def test_only_an_output_that_reads_a_changing_variable_is_refused(tmp_path):
    folder = extracted("statistics", tmp_path)
    assert_tensorflows("statistics", graphopt.load(folder, outputs=["y00"]))
    for output in ("y01", "y02"):
        with pytest.raises(graphopt.UnsupportedError, match=r"AssignAdd.*changes a variable"):
            graphopt.load(folder, outputs=[output])


@pytest.mark.parametrize(("name", "opset"), [("string-lookup", 18), ("upper-case", 20)])
def test_only_the_string_operators_raise_the_opset(name, opset, tmp_path):
    assert graphopt.load(extracted(name, tmp_path)).opset_imports[""] == opset


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read the asset 'ids.txt'"),
        (b"17\nmany\n", "line 2 of the asset 'ids.txt' has no int64"),
        (b"17\n\n3\n", "line 2 of the asset"),
        (b"17\n17\n", "two values for the key '17'"),
        (b"", "nothing in the graph fills its table"),
    ],
)
def test_a_damaged_asset_is_explained(content, complaint, tmp_path):
    folder = extracted("integer-lookup", tmp_path)
    (file := folder / "assets/ids.txt").unlink()
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(graphopt.GraphoptError, match=complaint):
        graphopt.load(folder)


@pytest.mark.parametrize("way", ["link", "relative", "absolute", "not listed"])
def test_no_file_outside_the_model_is_read(way, tmp_path):
    folder = extracted("tables-v1", tmp_path)
    outside = (folder / "assets/words.txt").rename(tmp_path / "words.txt")
    saved = message("SavedModel").FromString((folder / "saved_model.pb").read_bytes())
    (listed,) = (x for x in saved.meta_graphs[0].collection_def if x.key == "saved_model_assets")
    asset = message("Asset").FromString(listed.value.any_list.value[0].value)
    if way == "link":
        (folder / "assets/words.txt").symlink_to(outside)
    elif way == "not listed":
        asset.tensor_info.name = "other"
    else:
        asset.filename = str(outside) if way == "absolute" else "../../words.txt"
    listed.value.any_list.value[0].value = asset.SerializeToString()
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(graphopt.GraphoptError, match=r"outside the model's|no SavedModel's asset"):
        graphopt.load(folder)


def test_a_frozen_graph_brings_its_tables(tmp_path):
    saved = message("SavedModel").FromString(ARCHIVE.read("tables-v1/saved_model.pb"))
    (path := tmp_path / "frozen.pb").write_bytes(saved.meta_graphs[0].graph_def.SerializeToString())
    model = to_proto(graphopt.optimize(path, outputs=["LookupTableFindV2"]))
    feed = {"Placeholder:0": np.array([["fir", "ash", "oak"]], object)}
    assert runner(model).run(None, feed)[0].tolist() == [[4, -1, 0]]


@pytest.mark.parametrize("pattern", ["a+", "[^a]", "[é]", r"\d", "a|b", "[[:alpha:]]", "[<>]"])
def test_a_replacement_that_splitting_cannot_make_is_refused(pattern, tmp_path):
    (path := tmp_path / "graph.pbtxt").write_text(
        'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }'
        'node { name: "y" op: "StaticRegexReplace" input: "x" attr { key: "rewrite" '
        f'value {{ s: "<>" }} }} attr {{ key: "pattern" value {{ s: {pattern!r} }} }} }}',
        "utf-8",
    )
    with pytest.raises(graphopt.UnsupportedError, match="more than plain text"):
        graphopt.load(path)
