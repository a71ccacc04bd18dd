"""Where the user wants a TensorFlow graph to begin and end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Ends:
    """Names are tensors', with or without ":0", or a signature's keys."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    shapes: Mapping[str, Sequence[int | str | None]] = field(default_factory=dict)
