"""Each operator's meaning in the loop IR, one family a file."""

from graphopt.lowering.context import LOWERINGS
from graphopt.lowering.ops import (  # noqa: F401  (Importing a family registers it.)
    attention,
    bags,
    convolutions,
    elementwise,
    lookups,
    movement,
    norms,
    pooling,
    products,
    quantized,
    reductions,
    resize,
    sequential,
    stateful,
)

__all__ = ["LOWERINGS"]
