"""What a user asks of the precision, besides a narrow type."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.accuracy.inputs.cases import Feed
from graphopt.errors import GraphoptError, about, listing, quote
from graphopt.files import PathLike
from graphopt.passes.engine.options import Narrowing
from graphopt.precision.quantization.modes import MODES
from graphopt.runtime.feeds import read_feed, signature_of

Calibration = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Precision:
    quantize: str | None = None
    calibration: Calibration | None = None
    max_error: float | None = None

    def __post_init__(self) -> None:
        if self.quantize is not None and self.quantize not in MODES:
            raise GraphoptError(
                f"unknown mode {quote(self.quantize)}; choose {listing(list(MODES))}"
            )
        if self.quantize and MODES[self.quantize].is_static and self.calibration is None:
            raise GraphoptError(
                f"{self.quantize} needs calibration feeds, to learn the ranges from"
            )
        bound = self.max_error
        if bound is not None and not (isinstance(bound, Real) and 0 < bound < math.inf):
            raise GraphoptError(f"the largest error must be a positive number, not {quote(bound)}")


def narrowing_for(fp16: bool, bf16: bool) -> Narrowing | None:
    if fp16 and bf16:
        raise GraphoptError("choose either float16 or bfloat16")
    return (
        Narrowing(ir.DataType.FLOAT16 if fp16 else ir.DataType.BFLOAT16) if fp16 or bf16 else None
    )


def calibration_files(path: Path) -> list[Path]:
    return (
        sorted(x for x in path.iterdir() if x.suffix.lower() == ".npz" and x.name[0] != ".")
        if path.is_dir()
        else [path]
    )


def calibration_feeds(given: Calibration, model: ir.Model) -> list[Feed]:
    """Reads the feeds, and refuses one that does not suit the model."""
    signature, feeds = signature_of(model, {}), []
    if isinstance(given, str | os.PathLike):
        for path in calibration_files(Path(given)):
            with about(path):
                feeds.append(signature.numpy_feed(read_feed(path)))
    else:
        for number, feed in enumerate([given] if isinstance(given, Mapping) else given):
            with about(f"calibration feed {number}"):
                feeds.append(signature.numpy_feed(feed))
    if not feeds:
        with about(given if isinstance(given, str | os.PathLike) else None):
            raise GraphoptError("there is no calibration feed; a folder needs .npz files")
    return feeds
