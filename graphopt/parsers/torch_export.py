"""Reads what `torch.export` makes, through torch's own exporter to ONNX."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from typing import TYPE_CHECKING, TypeGuard

import onnx_ir as ir

from graphopt.errors import UnsupportedError, cause

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def is_exported_program(model: object) -> TypeGuard[ExportedProgram]:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(model, export.ExportedProgram)


def translate_program(program: ExportedProgram) -> ir.Model:
    """The exporter's optimizer is left out, since its rewrites are not checked."""
    import torch

    if importlib.util.find_spec("onnxscript") is None:
        raise UnsupportedError(
            "torch's exporter needs onnxscript; install graphopt's 'torch' extra"
        )
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        first: BaseException = error
        while first.__cause__ is not None:
            first = first.__cause__
        raise UnsupportedError(f"torch cannot export it to ONNX: {cause(first)}") from None
    assert exported is not None
    return exported.model
