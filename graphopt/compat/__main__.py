"""Runs a program as Python would, with graphopt's InferenceSession in place of onnxruntime's."""

from __future__ import annotations

import argparse
import importlib.util
import os
import pkgutil
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from graphopt.compat.onnxruntime.replacing import replace_onnxruntime
from graphopt.errors import cause, quote


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m graphopt.compat",
        "%(prog)s [--backend BACKEND] (SCRIPT | -m MODULE) [ARGS ...]",
        __doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--backend",
        choices=("auto", "triton", "onnxruntime"),
        default="auto",
        help="auto runs kernels where the program asks for a GPU and there is one",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.words:
        parser.error("name a script, or a module after -m")
    name, sys.argv[:] = given.words[0], given.words
    replace_onnxruntime(given.backend)
    if given.is_module:
        if not _is_module(name):
            parser.exit(1, f"{parser.prog}: there is no module {quote(name)}\n")
        runpy.run_module(name, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        del sys.path[0]  # This is the current folder, which only -m puts there.
    if pkgutil.get_importer(name) is not None:  # It is a folder or a zip file.
        runpy.run_path(name, run_name="__main__")
        return
    try:
        source = Path(name).read_bytes()
    except OSError as error:
        parser.exit(2, f"{parser.prog}: cannot open {quote(name)}: {cause(error)}\n")
    _run_script(os.path.abspath(name), source)


def _is_module(name: str) -> bool:
    with suppress(ModuleNotFoundError):
        return importlib.util.find_spec(name) is not None
    return False


def _run_script(path: str, source: bytes) -> None:
    """runpy would make `sys.argv[0]` and `__file__` the same, which Python does not."""
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = path
    exec(compile(source, path, "exec", dont_inherit=True), vars(script))


if __name__ == "__main__":
    main()
