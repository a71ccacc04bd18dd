"""The command line's grammar. Imports nothing heavy, so that --help is instant."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from graphopt import __version__
from graphopt.errors import GraphoptError, printable

_COMMANDS = {
    "check": "compare two models, or a model with its optimized or compiled self",
    "compile": "build a model's kernels for AMD GPUs; needs no GPU",
    "run": "run a model or a bundle on the inputs in an .npz file",
    "rules": "list the rewrite rules and their laws",
}
_EPILOG = "other commands (each takes --help):\n" + "\n".join(
    f"  graphopt {name:9}{summary}" for name, summary in _COMMANDS.items()
)
_BACKENDS = ("auto", "triton", "onnxruntime")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GraphoptError(f"{printable(message)} (see '{self.prog} --help')")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    command = argv[0] if argv and argv[0] in _COMMANDS else "optimize"
    parser = _Parser(
        prog="graphopt" if command == "optimize" else f"graphopt {command}",
        description=_COMMANDS.get(command, "Simplify an ONNX model without changing its results."),
        epilog=_EPILOG if command == "optimize" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _GRAMMARS[command](parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(command=command)
    return parser.parse_args(argv if command == "optimize" else argv[1:])


def _optimize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file, binary or text")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="may be MODEL itself")
    add("--fast-math", action="store_true", help="assume no NaN, infinity or signed zero")
    add("--skip", type=_names, action="extend", default=[], metavar="RULE", help="leave a rule out")
    checking = parser.add_mutually_exclusive_group().add_argument
    checking("--feed", type=Path, metavar="IN.npz", help="check on these inputs, not made-up ones")
    checking("--no-check", action="store_true", help="do not compare the result with the original")
    add("--trace", action="store_true", help="log each rule that fires or declines, and why")
    add("--version", action="version", version=f"graphopt {__version__}")


def _check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="A", help="the reference, run in ONNX Runtime")
    add("other", type=Path, nargs="?", metavar="B", help="default: A, optimized")
    add("--backend", choices=_BACKENDS, help="compile B for this backend")
    add("--feed", type=Path, metavar="IN.npz", help="use these inputs, not made-up ones")


def _compile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("--arch", type=_names, required=True, metavar="GFX,...", help="for example gfx942,gfx950")
    add("-o", "--output", type=Path, metavar="OUT.gopt", help="default: MODEL's name, here")
    add("--dump", type=Path, metavar="FOLDER", help="write the loop IR, kernels and assembly")


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_OR_BUNDLE")
    add("--feed", type=Path, required=True, metavar="IN.npz", help="the inputs, by name")
    add("-o", "--output", type=Path, required=True, metavar="OUT.npz")
    add("--backend", choices=_BACKENDS, default="auto", help="auto: Triton if there is a GPU")


def _rules(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", action="store_true", help="print the reference page")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


_GRAMMARS = {
    "optimize": _optimize,
    "check": _check,
    "compile": _compile,
    "run": _run,
    "rules": _rules,
}
