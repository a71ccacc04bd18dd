import json
import re
import zipfile

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.cli.main import main
from tests.support import MODELS, ROOT, assert_same, parse, run

FIXTURE = ROOT / "tests" / "fixtures" / "softmax-v1.gopt"
SOFTMAX = parse(
    "(float[N, 8] x) => (float[N, 8] y) { t = Mul(x, w) y = Softmax(t) }",
    w=np.arange(8, dtype=np.float32),
)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    arguments = [
        "compile",
        MODELS / "encoder.onnx",
        "--arch",
        "gfx942",
        "-o",
        folder / "m.gopt",
        "--dump",
        folder / "dump",
    ]
    assert main(list(map(str, arguments))) == 0
    return folder


def test_every_kernel_is_an_hsaco_with_no_spill_wide_loads_and_mfma_where_it_multiplies(built):
    with zipfile.ZipFile(built / "m.gopt") as archive:
        target = json.loads(archive.read("manifest.json"))["targets"]["gfx942"]
        assert target["launches"] == len(json.loads(archive.read("gfx942/plan.json"))["steps"]) == 8
        for name, kernel in target["kernels"].items():
            assembly = (built / "dump" / "gfx942" / f"{name}.s").read_text()
            assert archive.read(f"gfx942/{name}.hsaco").startswith(b"\x7fELF")
            assert kernel["spilled_vgprs"] == 0
            assert ("v_mfma" in assembly) == name.startswith(("gemm", "attention"))
            assert re.search("(buffer|global)_load_dwordx4", assembly) or name.endswith("_general")


def test_the_dump_says_what_was_fused_and_why_it_is_stored(built):
    listing = (built / "dump" / "loops.txt").read_text()
    assert "# Gelu node producing" in listing
    assert "is stored because a template would compute it again for each tile" in listing
    assert "because their loops differ" in listing


@pytest.mark.parametrize("backend", ["onnxruntime", "triton"])
def test_a_bundle_runs(built, backend):
    feed = dict(np.load(MODELS / "encoder.npz"))
    results = graphopt.compile(built / "m.gopt", backend=backend).run(feed)
    assert_same(list(results.values()), run(onnx.load(MODELS / "encoder.onnx"), feed))


def test_the_same_input_gives_the_same_bytes(built):
    assert (
        main(
            [
                "compile",
                str(MODELS / "encoder.onnx"),
                "--arch",
                "gfx942",
                "-o",
                str(built / "again.gopt"),
            ]
        )
        == 0
    )
    assert (built / "again.gopt").read_bytes() == (built / "m.gopt").read_bytes()


def test_a_version_1_bundle_opens():
    feed = {"x": np.ones((2, 8), np.float32)}
    assert_same([graphopt.compile(FIXTURE, backend="triton").run(feed)["y"]], run(SOFTMAX, feed))


def test_a_damaged_or_newer_bundle_is_a_clear_error(tmp_path):
    (tmp_path / "cut.gopt").write_bytes(FIXTURE.read_bytes()[:500])
    with zipfile.ZipFile(tmp_path / "new.gopt", "w") as archive:
        archive.writestr("manifest.json", '{"format": "graphopt-bundle", "version": 99}')
    with pytest.raises(graphopt.GraphoptError, match=r"cut\.gopt: not a readable bundle"):
        graphopt.compile(tmp_path / "cut.gopt")
    with pytest.raises(graphopt.GraphoptError, match=r"version is 99.*upgrade graphopt"):
        graphopt.compile(tmp_path / "new.gopt")


def test_an_unknown_architecture_is_refused(tmp_path, capsys):
    assert (
        main(
            [
                "compile",
                str(MODELS / "encoder.onnx"),
                "--arch",
                "gfx1",
                "-o",
                str(tmp_path / "m.gopt"),
            ]
        )
        == 2
    )
    assert "unknown architecture 'gfx1'; choose from gfx90a" in capsys.readouterr().err
