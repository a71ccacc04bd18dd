"""ONNX's recurrent layers. They have no spelling for kernels, which run the Loop of their cell."""

from __future__ import annotations

from graphopt.composites.common.composite import Composite, Spelling
from graphopt.composites.common.targets import ONNX, ONNX_RUNTIME

_STANDARD = Spelling(targets=[ONNX, ONNX_RUNTIME])
LSTM, GRU, RNN = (Composite(name, [_STANDARD]) for name in ("LSTM", "GRU", "RNN"))
