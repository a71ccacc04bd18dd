"""No name, file or signal costs the user anything, or ends in a traceback."""

import copy
import os
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphopt
from graphopt.accuracy.reference import Reference
from graphopt.rewrite import rule
from tests.support import assert_equivalent, assert_same, operators, parse, run

MODEL = parse(
    "(float[2, 64] x) => (float[2, 64] y) { p = MatMul(x, w) q = Identity(p) y = Relu(q) }",
    w=(64, 64),
)
ENDLESS = parse(
    """(float[256, 256] x) => (float[256, 256] y) <int64 n = {100000000}> { y = Loop(n, , x) <body =
    b (int64 i, bool c, float[256, 256] h) => (bool d, float[256, 256] k) { d = Identity(c) p = MatMul(h, x) k = Tanh(p) }> }"""
)
GRAPHOPT = [sys.executable, "-m", "graphopt"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(copy.deepcopy(MODEL), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    np.savez("in.npz", x=np.ones((2, 64), np.float32))


def contents():
    return {str(x): x.read_bytes() for x in Path().rglob("*") if x.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["run", "--feed", "in.npz"],
        ["compile", "--arch", "gfx942"],
        ["tune", "--arch", "gfx942"],
    ],
)
@pytest.mark.parametrize("name", ["m.onnx.data", "link.csv"])
def test_no_command_writes_over_the_inputs_weights(words, name, command):
    os.symlink("m.onnx.data", "link.csv")
    before = contents()
    command(*words[:1], "m.onnx", *words[1:], "-o", name, status=2)
    assert contents() == before


def test_save_does_not_either():
    with pytest.raises(graphopt.GraphoptError, match="the input's weights"):
        graphopt.save(graphopt.load("m.onnx"), "m.onnx.data")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["-o", "-"], "standard output"),
        (["-o", "out.gopt"], "a bundle"),
        (["-o", "out.ORT"], "ONNX Runtime's format"),
        (["-o", "a" * 300 + ".onnx"], "too long"),
        (["-o", "loop.onnx"], "a loop"),
        (["-o", "far.onnx"], "another folder"),
        (["-o", "missing/out.onnx"], "No such file"),
        (["-o", "out.onnx", "--skip", "constant_chian"], "constant_chain"),
        (["-o", "out.onnx", "--opset", "6"], "from 7"),
    ],
)
def test_a_usage_error_comes_before_the_original_runs(words, reason, command, monkeypatch):
    os.mkdir("store")
    os.symlink("loop.onnx", "loop.onnx")
    os.symlink("store/v1.onnx", "far.onnx")
    monkeypatch.setattr(Reference, "start", None)
    before = contents()
    assert reason in command("m.onnx", *words, status=2)["error"]
    assert contents() == before


@pytest.mark.parametrize("name", ["a" * 300, "loop.onnx"])
@pytest.mark.parametrize(
    "words",
    [
        ["check"],
        ["inspect"],
        ["optimize", "-o", "out.onnx"],
        ["run", "--feed", "in.npz", "-o", "out.npz"],
    ],
)
def test_an_input_with_an_impossible_name_gets_a_message(words, name, command):
    os.symlink("loop.onnx", "loop.onnx")
    assert name in command(words[0], name, *words[1:], status=2)["error"]


def test_an_error_on_the_way_does_not_wait_for_the_original():
    def failing(_):
        raise graphopt.GraphoptError("no further")

    with pytest.raises(graphopt.GraphoptError, match="no further"):
        graphopt.optimize(ENDLESS, passes=[failing])


def test_each_replaced_model_takes_its_weights_along_and_no_other_file(command):
    Path("out.onnx.data").write_bytes(b"another model's")
    for _ in range(4):
        command("m.onnx", "-o", "out.onnx")
        assert len(list(Path().glob("out.onnx*.data"))) == 2
    assert_equivalent(MODEL, onnx.load("out.onnx"))
    graphopt.save(MODEL, "out.onnx")
    assert [x.read_bytes() for x in Path().glob("out.onnx*.data")] == [b"another model's"]


def test_a_folder_whose_name_is_not_utf8_is_checked_like_any_other(command):
    (place := Path(os.fsdecode(b"mod\xe8les"))).mkdir()
    (place / "m.onnx").write_bytes(MODEL.SerializeToString())
    assert command(place / "m.onnx", "-o", place / "out.onnx")["checked"]


def test_a_deep_copy_of_a_loaded_model_can_be_saved():
    graphopt.save(copy.deepcopy(graphopt.load("m.onnx")), "copy.onnx")
    assert_equivalent(MODEL, onnx.load("copy.onnx"))


def test_sigterm_leaves_nothing_behind(tmp_path):
    onnx.save(ENDLESS, "slow.onnx")
    (out := Path("out")).mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    line = [*GRAPHOPT, "slow.onnx", "-o", "out/m.onnx"]
    with subprocess.Popen(
        line, stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}
    ) as child:
        while child.poll() is None and not any(
            x.stat().st_size for x in out.glob("*/*") if x.exists()
        ):
            time.sleep(0.05)
        child.terminate()
        assert (child.wait(), child.stderr.read().splitlines()[-1]) == (
            143,
            b"graphopt: interrupted",
        )
    assert not [*out.iterdir(), *scratch.glob("graphopt*")]


@pytest.mark.parametrize(
    ("other", "sink", "status"),
    [("Neg", "pipe", 1), ("Relu", "pipe", 0), ("Neg", "full", 1), ("Relu", "full", 2)],
)
def test_the_verdict_survives_an_output_that_takes_nothing(other, sink, status):
    for op in ("Relu", other):
        onnx.save(parse(f"(float[4] x) => (y) {{ y = {op}(x) }}"), f"{op}.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer if sink == "pipe" else "/dev/full", "wb") as output:
        done = subprocess.run(
            [*GRAPHOPT, "check", "Relu.onnx", f"{other}.onnx"],
            stdout=output,
            stderr=subprocess.PIPE,
        )
    assert done.returncode == status and b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("kind", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("float8e5m2", ml_dtypes.float8_e5m2)]
)
def test_a_type_that_numpy_lacks_passes_through_npz(kind, dtype, command):
    number = onnx.TensorProto.DataType.Value(kind.upper())
    onnx.save(
        parse(f"(float[3] x) => ({kind}[3] h) {{ h = Cast<to = {number}>(x) }}", 19), "down.onnx"
    )
    onnx.save(parse(f"({kind}[3] h) => (float[3] y) {{ y = Cast<to = 1>(h) }}", 19), "up.onnx")
    np.savez("x.npz", x=(x := np.float32([1.5, -2, 256])))
    command("run", "down.onnx", "--feed", "x.npz", "-o", "h.npz", "--backend", "onnxruntime")
    command("check", "down.onnx", "h.npz", "--feed", "x.npz")
    command("run", "up.onnx", "--feed", "h.npz", "-o", "y.npz", "--backend", "onnxruntime")
    assert_same(np.load("y.npz")["y"], x, exact=True)
    assert_same(np.load("h.npz")["h"].view(dtype).astype(np.float32), x, exact=True)


@pytest.mark.parametrize("place", range(0, 200, 20))
def test_a_damaged_feed_is_read_or_named(place, graphopt_cli):
    np.savez_compressed("in.npz", x=np.arange(128, dtype=np.float32).reshape(2, 64))
    data = bytearray(Path("in.npz").read_bytes())
    data[place : place + 20] = b"\xff" * 20
    Path("in.npz").write_bytes(data)
    result = graphopt_cli("m.onnx", "-o", "out.onnx", "--feed", "in.npz")
    assert result.status == 2 and "in.npz" in result.err


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("int32", [1, -(2**31)], [1, 3_000_000_000]),
        ("uint8", [0, 255], [-1, 0]),
        ("int64", [1, 2], [1, 2**63]),
        ("float16", [1, np.inf], [1, 1e5]),
    ],
)
def test_a_list_that_its_input_cannot_hold_is_refused(kind, good, bad):
    program = graphopt.compile(
        parse(f"({kind}[N] x) => (y) {{ y = Cast<to = 11>(x) }}"), backend="onnxruntime"
    )
    assert program.run({"x": good})["y"].tolist() == good
    with pytest.raises(graphopt.GraphoptError, match="input 'x'"):
        program.run({"x": bad})


@pytest.mark.parametrize("call", [graphopt.optimize, graphopt.compile, graphopt.check])
def test_a_private_operator_in_a_file_is_refused(call):
    onnx.save(
        parse("(float[4, 8] x) => (y) { y = graphopt.EmbeddingBag(x) }", domains=', "graphopt": 1'),
        "private.onnx",
    )
    with pytest.raises(
        graphopt.GraphoptError, match=r"private\.onnx: EmbeddingBag node .* private"
    ):
        call("private.onnx")


def test_private_marks_in_a_file_mean_nothing():
    model = parse(
        '(float[4, 8] x, int64[6, 1] i, float[6, 8] rows) => (y) { y = ScatterND<reduction = "add">(x, i, rows) }'
    )
    model.graph.node[0].metadata_props.add(key="graphopt.sorted", value="1")
    feed = {
        "x": np.zeros((4, 8), "f"),
        "i": np.array([[3], [0], [2], [0], [1], [3]]),
        "rows": np.ones((6, 8), "f"),
    }
    assert_same(graphopt.compile(model, backend="triton").run(feed)["y"], run(model, feed)[0])
    impostor = parse(
        """(float[3] a, float[3] b) => (y) { y = graphopt.tensorflow.AddN2(a, b) }
        <domain: "graphopt.tensorflow", opset_import: ["": 18]> AddN2 (p, q) => (r) { r = Sub(p, q) }""",
        domains=', "graphopt.tensorflow": 1',
    )
    assert operators(graphopt.optimize(impostor, check=False)) == "Sub"


@pytest.mark.parametrize(
    "source", [lambda b: b.output, lambda b: b.output.consumers()[0].outputs[0]]
)
def test_a_rule_that_makes_a_cycle_is_refused(source):
    @rule("Relu")
    def on_itself(b, x):
        """It builds on what it replaces."""
        return b.Abs(source(b))

    with pytest.raises(graphopt.GraphoptError, match="'on_itself' makes a cycle at Relu node"):
        graphopt.optimize(
            parse("(float[4] x) => (y) { r = Relu(x) y = Exp(r) }"), rules=[on_itself], check=False
        )


def test_a_rule_may_read_a_later_node_that_does_not_need_it():
    @rule("Relu")
    def from_magnitude(b, x):
        """relu(x) = (x + |x|) / 2"""
        later = next(node for node in x.consumers() if node.op_type == "Abs")
        return b.Mul(b.Add(x, later.outputs[0]), b.constant(0.5, b.dtype(x)))

    model = parse("(float[4] x) => (y, z) { y = Relu(x) z = Abs(x) }")
    assert operators(graphopt.optimize(model, rules=[from_magnitude])) == "Abs Add Mul"
