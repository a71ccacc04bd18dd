"""The command line's grammar. Imports nothing heavy, so that --help is instant."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from graphopt.errors import GraphoptError, printable, quote
from graphopt.version import __version__

_COMMANDS = {
    "check": "compare two models, or a model with its optimized or compiled self",
    "compile": "build a model's kernels for AMD GPUs; needs no GPU",
    "run": "run a model or a bundle on the inputs in an .npz file",
    "generate": "continue a text with a language model",
    "bench": "time a model on each backend that is present, and list its kernels",
    "tune": "find the best GEMM tiles for a model or a list of shapes; merge and explain tables",
    "doctor": "report ROCm, the GPUs, torch and Triton, and say what to install",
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
        description=_COMMANDS.get(
            command, "Simplify a model without changing its results, as ONNX."
        ),
        epilog=_EPILOG if command == "optimize" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _GRAMMARS[command](parser)
    if command not in ("rules", "doctor"):
        _model_options(parser.add_argument)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(command=command)
    return parser.parse_intermixed_args(argv if command == "optimize" else argv[1:])


def _model_options(add: Callable[..., object]) -> None:
    add("--inputs", type=_names, default=[], metavar="A,B", help="start the graph at these values")
    add("--outputs", type=_names, default=[], metavar="C,D", help="end the graph at these values")
    add("--signature", metavar="NAME", help="of a SavedModel; default: serving_default")


def _size_options(add: Callable[..., object]) -> None:
    add(
        "--input-shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,h,w",
        help="set an input's shape; a name is a dynamic size",
    )
    add("--dim", type=_dims, action="extend", default=[], metavar="NAME=N", help="fix a named size")


def _optimize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="ONNX, a frozen graph or a SavedModel")
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="may be an ONNX MODEL itself",
    )
    add("--opset", type=int, metavar="N", help="convert to this opset, and use its fused operators")
    add(
        "--target",
        choices=("onnx", "onnxruntime"),
        default="onnx",
        help="onnxruntime: also use its own operators",
    )
    add("--fp16", action="store_true", help="compute in float16 where the range allows")
    _size_options(add)
    add("--fast-math", action="store_true", help="assume no NaN, infinity or signed zero")
    add("--skip", type=_names, action="extend", default=[], metavar="RULE", help="leave a rule out")
    checking = parser.add_mutually_exclusive_group().add_argument
    checking("--feed", type=Path, metavar="IN.npz", help="check on these inputs, not made-up ones")
    checking("--no-check", action="store_true", help="do not compare the result with the original")
    add("--trace", action="store_true", help="log each rule that fires or declines, and why")
    add("--version", action="version", version=f"graphopt {__version__}")


def _check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="A", help="the reference")
    add(
        "other",
        type=Path,
        nargs="?",
        metavar="B",
        help="a model, a bundle, or A's outputs as .npz or test_data_set; default: A, optimized",
    )
    add(
        "--backend",
        metavar="NAME",
        help="runs B: triton, onnxruntime or auto, as compiled; reference, tensorflow, or a "
        "provider such as cpu or cuda, as it is",
    )
    add("--reference", default="onnxruntime", metavar="NAME", help="runs A; default: onnxruntime")
    add(
        "--ort-opt-level",
        choices=("disable", "basic", "extended", "all"),
        default="disable",
        help="ONNX Runtime's own optimization of A; default: disable",
    )
    add("--feed", type=Path, metavar="IN.npz", help="use these inputs, and make up only the rest")
    _size_options(add)
    add(
        "--range",
        type=_range,
        action="append",
        default=[],
        metavar="NAME=LOW,HIGH",
        help="draw an input from this range",
    )
    add("--seed", type=_seed, default=0, metavar="N", help="of the made-up inputs")
    for flag, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        summary = f"the {kind} tolerance, for one float type or for all"
        add(flag, type=_limit, action="append", default=[], metavar="[TYPE=]X", help=summary)
    add("--float64", action="store_true", help="on a difference, tell rounding from a fault")
    add(
        "--reduce",
        type=Path,
        nargs="?",
        const=Path("reduced"),
        metavar="FOLDER",
        help="write the smallest model and feed that still fail; default: reduced",
    )


def _compile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    _target_options(add)
    add("-o", "--output", type=Path, metavar="OUT.gopt", help="default: MODEL's name, here")
    add("--dump", type=Path, metavar="FOLDER", help="write the loop IR, kernels and assembly")


def _target_options(add: Callable[..., object]) -> None:
    add(
        "--arch",
        type=lambda text: _names(text.replace(";", ",")),
        action="extend",
        default=[],
        metavar="GFX,...",
        help="such as gfx942, mi355x, or gfx942:80 for 80 CUs; default: GPU_ARCHS, else native",
    )
    _table_option(add)
    add("--jobs", type=_count, metavar="N", help="compiler processes; default: one for each core")


def _table_option(add: Callable[..., object]) -> None:
    add(
        "--table",
        type=Path,
        action="append",
        default=[],
        metavar="CSV",
        help="a tuned table, besides the base one and MODEL's own",
    )


def _tune(parser: argparse.ArgumentParser) -> None:
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("files", type=Path, nargs="*", metavar="FILE", help="models, or CSV files")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="TABLE.csv",
        help="it keeps the rows that it has; default: the model's own table, or else the base one",
    )
    _target_options(add)
    add(
        "--m",
        type=lambda text: list(map(_count, _names(text))),
        action="extend",
        default=[],
        metavar="M,...",
        help="the values of a dynamic M; default: 16, 32, ... 4096",
    )
    add(
        "--candidates",
        type=_count,
        metavar="N",
        help="for each shape; default: 24, or 4 with no GPU",
    )
    mode("--merge", action="store_true", help="write the FILEs' best rows as one clean table")
    mode("--explain", action="store_true", help="say which tiles are chosen, and why")


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_OR_BUNDLE")
    add("--feed", type=Path, required=True, metavar="IN.npz", help="the inputs, by name")
    add("-o", "--output", type=Path, required=True, metavar="OUT.npz")
    add("--backend", choices=_BACKENDS, default="auto", help="auto: Triton if there is a GPU")
    _table_option(add)


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_OR_BUNDLE")
    add("--prompt", required=True, metavar="TEXT")
    add("--tokenizer", type=Path, metavar="FILE", help="default: the tokenizer.json beside MODEL")
    add("--max-new-tokens", type=_count, default=64, metavar="N", help="default: 64")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=_count, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="and among the likeliest that make P")
    add("--seed", type=_seed, metavar="N")
    add(
        "--stop",
        action="append",
        default=[],
        metavar="TOKEN",
        help="end with this token; default: the end token that the files beside the tokenizer name",
    )
    add("--backend", choices=_BACKENDS, default="auto", help="auto: Triton if there is a GPU")


def _bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("--feed", type=Path, metavar="IN.npz", help="use these inputs, not made-up ones")
    add("--arch", metavar="GFX", help="model the kernels for this GPU; default with no GPU: gfx942")
    add("--seconds", type=_seconds, default=1.0, metavar="S", help="for each backend; default: 1")


def _rules(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", action="store_true", help="print the reference page")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {quote(text)}")
    return int(text)


def _seed(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a number") from None


def _limit(text: str) -> tuple[str, float]:
    kind, _, number = text.rpartition("=")
    return kind, _number(number)


def _range(text: str) -> tuple[str, tuple[float, ...]]:
    name, _, ends = text.rpartition("=")
    if not name or len(_names(ends)) != 2:
        raise argparse.ArgumentTypeError(f"expected NAME=LOW,HIGH, not {quote(text)}")
    return name, tuple(map(_number, _names(ends)))


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]*)?|\.[0-9]+", text):
        raise argparse.ArgumentTypeError(f"expected a number of seconds, not {quote(text)}")
    return float(text)


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, equals, sizes = text.rpartition("=")
    if not equals or not name:
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,h,w, not {quote(text)}")
    entries = ["-1" if size == "?" else size for size in _names(sizes)]
    for size in entries:
        if not re.fullmatch(r"-1|[0-9]{1,18}|[^\W\d].*", size):
            raise argparse.ArgumentTypeError(f"{quote(size)} is neither a size nor a name")
    return name, [int(size) if size[0] in "-0123456789" else size for size in entries]


def _dims(text: str) -> list[tuple[str, int]]:
    pairs = [entry.rpartition("=") for entry in _names(text)]
    if not pairs or not all(name and re.fullmatch(r"[0-9]{1,18}", size) for name, _, size in pairs):
        raise argparse.ArgumentTypeError(f"expected NAME=N, not {quote(text)}")
    return [(name, int(size)) for name, _, size in pairs]


_GRAMMARS: dict[str, Callable[[argparse.ArgumentParser], None]] = {
    "optimize": _optimize,
    "check": _check,
    "compile": _compile,
    "run": _run,
    "generate": _generate,
    "bench": _bench,
    "tune": _tune,
    "doctor": lambda _: None,
    "rules": _rules,
}
