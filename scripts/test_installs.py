#!/usr/bin/env python3
"""Installs graphopt as a user would, into bare environments outside the checkout, and runs it.

The wheel gets the oldest versions that pyproject.toml admits, and the git URL the newest. Both are
made from a copy of the files as they are now. Needs pip and git, and nothing else.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "models" / "encoder.onnx"
SAVED_MODEL = ROOT / "tests" / "fixtures" / "tensorflow" / "saved_2"
LIBRARY = f"""
import importlib.resources, importlib.util, graphopt
from graphopt.compat import simplify
assert importlib.util.find_spec("torch") is None
assert importlib.resources.files("graphopt").joinpath("py.typed").is_file()
assert simplify({str(SAMPLE)!r}, 1)[1]
"""


def run(folder, *command, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def oldest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [entry.partition(",")[0].replace(">=", "==") for entry in project["dependencies"]]


def repository_in(folder):
    shutil.copytree(ROOT / "graphopt", folder / "graphopt", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "A copy"]):
        run(folder, *git, *arguments)
    return f"git+{folder.as_uri()}"


def try_out(kind):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A copy of Python could still be open for writing in the other thread's child.
        venv.create(folder / "env", symlinks=True, with_pip=True)
        tools = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        python, graphopt, wanted = (
            tools / "python",
            tools / "graphopt",
            [repository_in(folder / "source")],
        )
        if kind == "wheel":
            run(folder, python, "-m", "pip", "wheel", "--no-deps", *wanted)
            wanted = [*folder.glob("graphopt-*.whl"), *oldest_versions()]
        run(folder, python, "-m", "pip", "install", "--no-compile", *wanted)
        for model in (SAVED_MODEL, SAMPLE):
            done = run(folder, graphopt, model, "out.onnx", "--report", "out.html", "--json")
            result = json.loads(done.stdout)
            assert result["checked"] and result["nodes"]["after"] < result["nodes"]["before"], (
                result
            )
        run(folder, graphopt, "inspect", SAMPLE, "out.onnx")
        running = graphopt, "run", "out.onnx", "--feed", SAMPLE.with_suffix(".npz"), "-o", "out.npz"
        run(folder, *running)
        assert "'triton' extra" in run(folder, *running, "--backend", "triton", status=2).stderr
        run(folder, python, "-c", LIBRARY)
    print(f"The {kind} installs and runs.")


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        list(pool.map(try_out, ["wheel", "git URL"]))
