"""A model in any form that a caller may pass."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from graphopt.errors import GraphoptError
from graphopt.files import PathLike
from graphopt.ir.extras import copy_model
from graphopt.ir.order import sort_model
from graphopt.ir.validation import validate
from graphopt.parsers.onnx import read_file, read_proto
from graphopt.parsers.onnx.formats import is_binary
from graphopt.parsers.onnx.strings import with_valid_strings

ModelLike = ir.Model | onnx.ModelProto | PathLike


class Source:
    def __init__(self, model: ModelLike) -> None:
        if not isinstance(model, ir.Model | onnx.ModelProto | str | os.PathLike):
            raise GraphoptError(
                f"a model is a path, a ModelProto or an onnx_ir.Model, not {type(model).__name__}"
            )
        self._model = model
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None

    def load(self) -> ir.Model:
        """A sorted, valid copy that the caller may change."""
        if isinstance(self._model, onnx.ModelProto):
            return read_proto(with_valid_strings(self._model))
        if isinstance(self._model, ir.Model):
            sort_model(self._model)  # Copying needs the order; it changes no meaning.
            validate(self._model)
            return copy_model(self._model)
        return read_file(self._model)

    @property
    def binary_file(self) -> Path | None:
        """The file, if another runtime can read it without our help."""
        try:
            return self.path if self.path and self.path.is_file() and is_binary(self.path) else None
        except OSError:
            return None
