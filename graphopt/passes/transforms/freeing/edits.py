"""The two changes that free a size: a target that follows the input, and an operand that does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.building.factory import NodeFactory
from graphopt.ir.nodes import operand
from graphopt.ir.symbolic.polynomial import Dim, product
from graphopt.passes.transforms.freeing.placement import Factors

Sources = Mapping[Dim, tuple[ir.Value, int]]
"""Each size can be read from this axis of this value."""


class Target(NamedTuple):
    """This input, a shape, gets these sizes."""

    input: int
    axes: Sequence[Factors]

    def apply(self, b: NodeFactory, sources: Sources) -> ir.Value:
        if all(isinstance(product(factors), int) for factors in self.axes):
            return b.constant([product(factors) for factors in self.axes])
        sizes = [reduce(b.Mul, (_size(b, x, sources) for x in factors)) for factors in self.axes]
        return b.Concat(*sizes, axis=0)


class Repeat(NamedTuple):
    """This input is the same all along an axis, which gets another size."""

    input: int
    axis: int
    size: Dim

    def apply(self, b: NodeFactory, sources: Sources) -> ir.Value:
        x = operand(b.node, self.input)
        shape = b.shape(x) or ()
        first = x if shape[self.axis] == 1 else b.Gather(x, b.constant([0]), axis=self.axis)
        if self.size == 1:
            return first
        sizes = [(self.size,), *[(1,)] * (len(shape) - self.axis - 1)]
        return b.Expand(first, Target(1, sizes).apply(b, sources))


def readable(factors: Factors, sources: Sources) -> Factors | None:
    """Returns the same size as a product of numbers and of sizes that some value has."""
    whole = (product(factors),)
    ways = whole, tuple(x for x in factors if x != 1)
    return next((way for way in ways if all(isinstance(x, int) or x in sources for x in way)), None)


def _size(b: NodeFactory, size: Dim, sources: Sources) -> ir.Value:
    if isinstance(size, int):
        return b.constant([size])
    value, axis = sources[size]
    return b.Gather(b.Shape(value), b.constant([axis]))
