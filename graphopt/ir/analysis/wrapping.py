"""Says which results of arithmetic on sizes cannot wrap around in their integer type.

A model that handles a tensor's sizes in int32 relies on that tensor having fewer than 2³¹ elements.
So a product fits if the element count of a measured tensor holds it. Other arithmetic has to fit
for all sizes up to 2²⁵, which a hash or a scaling by a sample rate does not.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from graphopt.ir.analysis.facts import Data, Facts
from graphopt.ir.symbolic.dims import Operation, floordiv, minimum, modulo
from graphopt.ir.symbolic.polynomial import Atom, Dim, Monomial, divide_term, low, terms_of

_LARGEST_SIZE = 1 << 25
_MOST_ELEMENTS = 1 << 31


def in_range(facts: Facts, data: Data | None, dtype: ir.DataType | None) -> Data | None:
    """Forgets the elements that may wrap around in `dtype`."""
    if data is None or dtype is None or dtype == ir.DataType.BOOL:
        return data
    limit = 1 << (dtype.bitwidth - 1)

    def fits(element: Dim) -> bool:
        if isinstance(element, int):
            return -limit <= element < limit
        return _reach(facts, element) < limit

    return tuple(x if x is not None and fits(x) else None for x in data)


def _reach(facts: Facts, size: Dim) -> float:
    """Returns a bound on the magnitude of `size`."""
    return sum(_term_reach(facts, *term) for term in terms_of(size))


def _term_reach(facts: Facts, monomial: Monomial, factor: int) -> float:
    reach = abs(factor) * math.prod(_atom_reach(facts, atom) for atom in monomial)
    if reach < _MOST_ELEMENTS or not monomial:
        return reach
    counts = (n for whole, n in facts.counts.items() if divide_term((whole, 1), (monomial, 1)))
    count = max(counts, default=0)
    # A tensor's own count is given the reach of one size, so that a few of them can be added.
    return _LARGEST_SIZE if count >= abs(factor) else min(reach, _scaled(abs(factor), count))


def _scaled(factor: int, count: int) -> float:
    return factor * _MOST_ELEMENTS / count if count else math.inf


def _atom_reach(facts: Facts, atom: Atom) -> float:
    if not isinstance(atom, Operation):
        return _LARGEST_SIZE
    reaches = [_reach(facts, part) for part in atom.args]
    if atom.function is floordiv:
        return reaches[0] / max(low(atom.args[1]), 1) + 1
    if atom.function is modulo:
        return reaches[1]
    return min(reaches) if atom.function is minimum and atom.low >= 0 else max(reaches)
