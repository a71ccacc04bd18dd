"""Stand-ins for `onnxruntime.InferenceSession`, `onnxsim.simplify` and `onnxslim.slim`.

`docs/migrating.md` has the differences.
"""

from graphopt.compat.calls import simplify, slim
from graphopt.compat.onnxruntime.session import InferenceSession

__all__ = ["InferenceSession", "simplify", "slim"]
