"""ONNX's recurrent layers. Every target has them as they are."""

from __future__ import annotations

from graphopt.composites.common.composite import Composite, Spelling

LSTM, GRU, RNN = (Composite(name, [Spelling()]) for name in ("LSTM", "GRU", "RNN"))
