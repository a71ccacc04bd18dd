"""Stand-ins for `onnxsim.simplify` and `onnxslim.slim`. `docs/migrating.md` has the differences."""

from graphopt.compat.calls import simplify, slim

__all__ = ["simplify", "slim"]
