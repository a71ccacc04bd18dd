"""Picks the next token from a model's scores."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphopt.errors import GraphoptError
from graphopt.ir.io.weights import Array


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1):
            raise GraphoptError("temperature must not be negative, and top_p must be in (0, 1]")
        if self.top_k is not None and self.top_k < 1:
            raise GraphoptError("top_k must be positive")

    def pick(self, logits: Array, random: np.random.Generator) -> int:
        if not np.isfinite(logits.max()):
            raise GraphoptError("the model's scores are NaN or infinite")
        if not self.temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k]
        mass = np.exp((logits[order].astype(np.float64) - logits.max()) / self.temperature).cumsum()
        kept = np.searchsorted(mass, self.top_p * mass[-1])
        return int(order[np.searchsorted(mass, random.random() * mass[kept])])
