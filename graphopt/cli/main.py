"""The entry point, and the meaning of its exit status."""

from __future__ import annotations

import gc
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence

from graphopt.cli.arguments import parse
from graphopt.cli.display import paint, showing_status
from graphopt.cli.startup import import_onnx_ir_without_sympy
from graphopt.errors import GraphoptError, MismatchError

DONE, DIFFERENT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def run() -> None:
    """Runs as a process of its own, which can do without Python's housekeeping."""
    # A graph is many small linked objects that live to the end, so collecting only costs time.
    gc.set_threshold(200_000, 50, 1000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A legacy code page lacks most of Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        status = DONE
    except KeyboardInterrupt:  # A second one, or one while the result is printed.
        status = INTERRUPTED
    sys.stderr.flush()
    os._exit(status)


def main(argv: Sequence[str]) -> int:
    try:
        arguments = parse(argv)
        import_onnx_ir_without_sympy()
        with showing_status(trace=getattr(arguments, "trace", False), quiet=arguments.quiet):
            # Only one command is imported, so that the optimizer does not wait for the compiler.
            command = importlib.import_module(f"graphopt.cli.commands.{arguments.command}")
            outcome = command.main(arguments)
    except GraphoptError as error:
        print(f"graphopt: {paint('error:', 'red', sys.stderr)} {error}", file=sys.stderr)
        if "--json" in argv:
            print(json.dumps({"error": str(error)}))
        return DIFFERENT if isinstance(error, MismatchError) else BAD_INPUT
    except (KeyboardInterrupt, ImportError) as error:
        # An extension module that is interrupted as it loads calls that an ImportError.
        if not any(
            isinstance(x, KeyboardInterrupt) for x in (error, error.__cause__, error.__context__)
        ):
            raise
        print("graphopt: interrupted", file=sys.stderr)
        if "--json" in argv:
            print(json.dumps({"error": "interrupted"}))
        return INTERRUPTED
    if arguments.json:
        print(json.dumps(outcome.data))
    elif not (arguments.quiet and outcome.is_receipt):
        print(outcome.text)
    return DONE if outcome.ok else DIFFERENT
