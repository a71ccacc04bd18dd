"""What every command does for a person at a terminal, and for a script."""

import io
import signal
import subprocess
import sys

import onnx
import pytest

import graphopt
from graphopt.cli.grammar import COMMANDS
from tests.support import MODELS, parse

CONVNET = MODELS / "convnet.onnx"
INTERRUPTED_WHILE_WRITING = """import signal, sys
from graphopt.cli.main import run
from graphopt.ir.io.saving import StagedModel
StagedModel.commit = lambda _: signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
run()"""


@pytest.mark.parametrize("name", COMMANDS)
def test_version_and_help(graphopt_cli, capsys, name):
    for flag, wanted in (("--version", graphopt.__version__), ("--help", "examples:")):
        with pytest.raises(SystemExit, match="0"):
            graphopt_cli(name, flag)
        assert wanted in capsys.readouterr().out


def test_quiet_prints_only_what_matters(graphopt_cli, tmp_path):
    result = graphopt_cli(CONVNET, tmp_path / "out.onnx", "--quiet")
    assert (result.status, result.out, result.err) == (0, "", "")
    assert graphopt_cli("check", CONVNET, "-q").out == ""
    assert "Conv" in graphopt_cli("inspect", CONVNET, "-q").out
    onnx.save(
        parse("(float[3] x) => (y) { y = my.Op(x) }", domains=', "my": 1'), tmp_path / "a.onnx"
    )
    assert "unchecked" in graphopt_cli(tmp_path / "a.onnx", tmp_path / "out.onnx", "-q").err


@pytest.mark.parametrize(
    ("is_terminal", "no_colour", "is_coloured"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_colour(graphopt_cli, monkeypatch, is_terminal, no_colour, is_coloured):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_colour)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream := Stream())
        graphopt_cli("check", CONVNET)
    assert ("\x1b[32mok" in stream.getvalue()) is is_coloured


def test_ctrl_c_leaves_one_line_and_no_file(tmp_path):
    arguments = [CONVNET, tmp_path / "out.onnx", "--report", tmp_path / "out.html"]
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_WHILE_WRITING, *arguments],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (128 + signal.SIGINT, "")
    assert done.stderr.endswith("graphopt: interrupted\n")
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_legacy_code_page_is_no_obstacle(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = subprocess.run(
        [sys.executable, "-m", "graphopt", "rules"], capture_output=True, check=True
    )
    assert b"fuse_gelu" in done.stdout


def test_weights_among_the_inputs_are_pointed_out(command, tmp_path):
    onnx.save(
        parse("(float[4] x, float[4] w) => (y) { t = Neg(w) y = Mul(x, t) }", w=(4,)),
        path := tmp_path / "a.onnx",
    )
    assert "--freeze" in command(path, tmp_path / "out.onnx")["stderr"]
    assert command(path, tmp_path / "out.onnx", "--freeze")["nodes"]["after"] == 1
