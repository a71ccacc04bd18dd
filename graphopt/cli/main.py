"""The entry point, and the meaning of its exit status."""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from graphopt.cli.arguments import parse
from graphopt.cli.startup import import_onnx_ir_without_sympy
from graphopt.errors import GraphoptError, MismatchError

DONE, DIFFERENT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
_MODULES = {"generate": "generate", **dict.fromkeys(("compile", "doctor", "tune"), "rocm_commands")}


def run() -> None:
    """Run as a process of its own, which can do without Python's housekeeping."""
    # A graph is many small linked objects that live to the end, so collecting only costs time.
    gc.set_threshold(200_000, 50, 1000)
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        status = DONE
    sys.stderr.flush()
    os._exit(status)


def main(argv: Sequence[str]) -> int:
    try:
        arguments = parse(argv)
        import_onnx_ir_without_sympy()
        from graphopt.cli.display import showing_status

        with showing_status(trace=getattr(arguments, "trace", False)):
            report = _implementation(arguments.command)(arguments)
    except GraphoptError as error:
        print(f"graphopt: error: {error}", file=sys.stderr)
        if "--json" in argv:
            print(json.dumps({"error": str(error)}))
        return DIFFERENT if isinstance(error, MismatchError) else BAD_INPUT
    except KeyboardInterrupt:
        print("graphopt: interrupted", file=sys.stderr)
        if "--json" in argv:
            print(json.dumps({"error": "interrupted"}))
        return INTERRUPTED
    print(json.dumps(report.data) if arguments.json else report.text)
    return DONE if report.ok else DIFFERENT


def _implementation(command: str) -> Callable[[Any], Any]:
    """Only its own module is imported, so that the optimizer does not wait for the compiler."""
    module = _MODULES.get(command, "commands")
    functions = vars(importlib.import_module(f"graphopt.cli.{module}"))
    return functions.get(command) or functions[f"{command}_"]
