"""Each operator's meaning in the loop IR, one family a file."""

from __future__ import annotations

from graphopt.discovery import modules_of
from graphopt.lowering.frontend.context import LOWERINGS

modules_of(__name__)  # Importing a family registers it.

__all__ = ["LOWERINGS"]
