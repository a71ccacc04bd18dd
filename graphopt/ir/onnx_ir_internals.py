"""All that graphopt takes from `onnx_ir`'s private names. A test fails if one of them changes."""

from collections.abc import Callable, Mapping, Sized
from operator import attrgetter
from typing import Any, TypeAlias

import onnx_ir as ir

TensorBase: TypeAlias = ir._core.TensorBase
"""A lazy tensor needs this base, since `onnx_ir` tests for it and not for its protocol."""

uses_of: Callable[[ir.Value], Sized] = attrgetter("_uses")
"""`Value.uses()` copies, which is quadratic for a constant that thousands of nodes share."""

# `Value.meta` and `Value.metadata_props` would give each value that is asked an empty store.
meta_of: Callable[[ir.Value], Mapping[str, Any] | None] = attrgetter("_metadata")
metadata_props_of: Callable[[ir.Value], Mapping[str, str] | None] = attrgetter("_metadata_props")
