"""Kernels that no expression for one element describes: with several results, or ragged loops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from graphopt.ir.polynomial import Dim, symbols_of
from graphopt.lowering.indexing import Index, Var
from graphopt.lowering.loop_ir import Indirect, Scalar, rewrite, rewrite_index

BAG, BOUNDS = "embedding_bag", "bounds_check"
CAUSAL, RECURRENCE = "causal_conv", "linear_attention"
CHECKED_BY_A_PROGRAM = 1024


@dataclass(frozen=True)
class Store:
    tensor: int
    index: Index
    value: Scalar
    scatter: str = ""
    """How a value joins what the tensor already holds; empty where the kernel fills the tensor."""
    appends: bool = False
    """Whether it only writes the end of a tensor whose beginning is there already."""

    @property
    def scalars(self) -> list[Scalar]:
        picks = (atom for atom in sorted(symbols_of(*self.index)) if isinstance(atom, Indirect))
        return [self.value, *(atom.value for atom in picks)]

    def at(self, bindings: Mapping[Var, Dim]) -> Store:
        index, value = rewrite_index(self.index, bindings), rewrite(self.value, bindings)
        return replace(self, index=index, value=value)

    def replacing(self, parts: Mapping[Scalar, Scalar]) -> Store:
        if not parts:
            return self
        index, value = rewrite_index(self.index, {}, parts), rewrite(self.value, {}, parts=parts)
        return replace(self, index=index, value=value)


@dataclass(frozen=True)
class Part:
    """One job in a routine. Its code generator says what the axes and the operands mean."""

    axes: tuple[Var, ...]
    """The last lies fastest in the results."""
    operands: Mapping[str, Scalar]
    results: tuple[int, ...] = ()
    label: str = ""

    def replacing(self, parts: Mapping[Scalar, Scalar]) -> Part:
        operands = {name: rewrite(x, {}, parts=parts) for name, x in self.operands.items()}
        return replace(self, operands=operands)


@dataclass(frozen=True)
class Routine:
    kind: str
    """One of the names above, or "pointwise"."""
    parts: tuple[Part, ...]
    stores: tuple[Store, ...]
    row: Var | None = None
    """An axis that each program has whole, so that an operand may reduce over it."""
    overwrites: Mapping[int, int] = field(default_factory=dict)
    """By result, an operand in whose memory it may be written."""

    @property
    def absorbs(self) -> bool:
        """Whether it reads each operand about once, so that computing it there costs nothing."""
        return self.kind in (BAG, BOUNDS, RECURRENCE)
