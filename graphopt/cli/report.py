"""What a command hands back, and what all commands do with their arguments."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from graphopt import api
from graphopt.errors import GraphoptError, printable
from graphopt.parsers.source import Source
from graphopt.runtime.feeds import read_feed


class Report(NamedTuple):
    text: str
    data: dict[str, Any]
    ok: bool = True


def source_of(arguments: Namespace, path: Path | None = None) -> Source:
    """The path itself where that will do, since ONNX Runtime can then read the file directly."""
    path = path or arguments.model
    chosen = {name: getattr(arguments, name) for name in ("signature", "inputs", "outputs")}
    return Source(api.load(path, **chosen) if any(chosen.values()) else path)


def feed_of(arguments: Namespace) -> dict[str, Any] | None:
    return None if arguments.feed is None else read_feed(arguments.feed)


def wrote(path: Path) -> str:
    return f"Wrote {printable(str(path))}"


def require_distinct(output: Path, *inputs: Path | None) -> None:
    for path in inputs:
        if path is not None and path.exists() and output.exists() and path.samefile(output):
            raise GraphoptError(f"{printable(str(path))}: the output would overwrite this input")
