"""Each operator's meaning in the loop IR, one family a file."""

from graphopt.lowering.context import LOWERINGS
from graphopt.lowering.ops import elementwise, movement, products, reductions

__all__ = ["LOWERINGS", "elementwise", "movement", "products", "reductions"]
