"""Which external data a model may have: its own folder's, and its own in a Hugging Face cache."""

import hashlib
import os

import onnx
import pytest

import graphopt
from graphopt.compat import InferenceSession
from graphopt.errors import GraphoptError
from tests.support import ROOT, assert_same, make_feed, parse, run

MODEL = parse("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=(32, 32))
WEIGHTS = MODEL.graph.initializer[0].raw_data
FEED = make_feed(MODEL, (3,))


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def written(path, content=WEIGHTS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def naming(location):
    model = onnx.load_from_string(MODEL.SerializeToString())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


class Hub:
    """One repository in a cache, laid out as huggingface_hub does it."""

    def __init__(self, root, name="models--someone--tiny"):
        self.store, self.blobs = root / "hub" / "blobs", root / "hub" / name / "blobs"
        self.snapshot = self.blobs.with_name("snapshots") / ("5e" * 20)
        self.marker = written(self.store / ".huggingface-shared-blobs", b"1\n")

    def add(self, name, content, shared=True):
        key = hashlib.sha256(content).hexdigest()
        blob = self.blobs / key[::-1]
        if shared:
            link(blob, written(self.store / key[:2] / key, content))
        else:
            written(blob, content)
        return link(self.snapshot / name, blob)


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path)


@pytest.mark.parametrize("model_is_shared", [False, True])
@pytest.mark.parametrize("weights_are_shared", [False, True])
def test_a_model_opens_from_the_cache(hub, model_is_shared, weights_are_shared, no_gpu, caplog):
    path, wanted = hub.add("onnx/m.onnx", naming("m.data"), model_is_shared), run(MODEL, FEED)
    hub.add("onnx/m.data", WEIGHTS, weights_are_shared)
    assert graphopt.check(path, MODEL).ok
    assert graphopt.check(MODEL, path).ok
    assert_same(graphopt.compile(hub.snapshot).run(FEED)["y"], wanted[0])
    assert_same(InferenceSession(path).run(None, FEED), wanted)
    assert not caplog.text


def test_the_result_is_checked_and_stands_alone(hub, command, tmp_path):
    path = hub.add("m.onnx", naming("m.data"))
    hub.add("m.data", WEIGHTS)
    assert command(path, "-o", tmp_path / "out.onnx")["checked"]
    assert_same(run(onnx.load(tmp_path / "out.onnx"), FEED), run(MODEL, FEED))


def test_links_to_a_snapshots_files_open_too(hub, tmp_path):
    link(tmp_path / "app" / "m.data", hub.add("m.data", WEIGHTS))
    path = link(tmp_path / "app" / "m.onnx", hub.add("m.onnx", naming("m.data")))
    assert graphopt.check(path, MODEL).ok


def test_a_snapshot_generates_what_its_folder_does(hub, graphopt_cli):
    folder = ROOT / "tests" / "fixtures" / "language" / "genai_smollm3_window"
    for file in folder.iterdir():
        hub.add(file.name, file.read_bytes(), shared=".onnx" in file.name)
    flags = "--prompt", "the", "--max-new-tokens", 3, "--backend", "onnxruntime"
    results = [graphopt_cli("generate", x, *flags) for x in (folder, hub.snapshot)]
    assert [x.status for x in results] == [0, 0], results[1].err
    assert results[0].out == results[1].out


def a_link_out(hub, root):
    link(hub.snapshot / "m.data", written(root / "private"))


def a_blob_that_links_out(hub, root):
    link(hub.snapshot / "m.data", link(hub.blobs / "x", written(root / "private")))


def an_entry_of_the_store_that_links_out(hub, root):
    link(hub.add("m.data", WEIGHTS).resolve(), written(root / "private"))


def a_link_to_another_repository(hub, root):
    link(hub.snapshot / "m.data", Hub(root, "models--other--gated").add("m.data", WEIGHTS))


def a_link_straight_into_the_store(hub, _):
    beside_the_model = (hub.snapshot / "m.onnx").resolve().parent
    link(hub.snapshot / "m.data", written(beside_the_model / (beside_the_model.name * 32)))


def a_blob_that_links_to_no_entry(hub, _):
    link(hub.snapshot / "m.data", link(hub.blobs / "x", written(hub.store / "notes")))


def a_store_without_its_marker(hub, _):
    hub.add("m.data", WEIGHTS)
    hub.marker.unlink()


@pytest.mark.parametrize(
    "arrange",
    [
        a_link_out,
        a_blob_that_links_out,
        an_entry_of_the_store_that_links_out,
        a_link_to_another_repository,
        a_link_straight_into_the_store,
        a_blob_that_links_to_no_entry,
        a_store_without_its_marker,
    ],
)
def test_a_link_to_anywhere_else_is_refused(hub, arrange, tmp_path):
    path = hub.add("m.onnx", naming("m.data"))
    arrange(hub, tmp_path)
    with pytest.raises(GraphoptError, match=r"'m\.data', which is outside the model's folder"):
        graphopt.load(path)


@pytest.mark.parametrize("shared", [False, True])
def test_a_name_that_leaves_the_folder_is_refused(hub, shared):
    blob = hub.add("m.data", WEIGHTS, shared).readlink()
    for location in (str(blob), str((hub.snapshot / blob).resolve())):
        with pytest.raises(GraphoptError, match="outside the model's folder"):
            graphopt.load(hub.add("m.onnx", naming(location), shared))


def test_links_that_form_a_loop_are_refused(hub):
    link(hub.blobs / "x", link(hub.snapshot / "m.data", hub.blobs / "x"))
    with pytest.raises(GraphoptError, match=r"m\.data"):
        graphopt.load(hub.add("m.onnx", naming("m.data")))


def test_a_cached_file_is_never_written_over(hub):
    path = hub.add("m.onnx", MODEL.SerializeToString())
    with pytest.raises(graphopt.GraphoptError, match="links into a download cache"):
        graphopt.save(MODEL, path)
