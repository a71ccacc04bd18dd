"""What fusion produces: the work of one kernel, still in its tensors' own axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from graphopt.ir.polynomial import Dim, symbols_of
from graphopt.lowering.indexing import Index, Var
from graphopt.lowering.loop_ir import (
    Indirect,
    Load,
    Scalar,
    Tensor,
    loads_of,
    rewrite,
    rewrite_index,
)


@dataclass(frozen=True)
class Store:
    tensor: int
    index: Index
    value: Scalar
    scatter: str = ""
    """How a value joins what the tensor already holds; empty where the kernel fills the tensor."""

    @property
    def scalars(self) -> list[Scalar]:
        picks = (atom for atom in sorted(symbols_of(*self.index)) if isinstance(atom, Indirect))
        return [self.value, *(atom.value for atom in picks)]

    def at(self, bindings: Mapping[Var, Dim]) -> Store:
        index, value = rewrite_index(self.index, bindings), rewrite(self.value, bindings)
        return replace(self, index=index, value=value)

    def replacing(self, parts: Mapping[Scalar, Scalar]) -> Store:
        return replace(self, value=rewrite(self.value, {}, parts=parts)) if parts else self


@dataclass(frozen=True, eq=False)
class Group:
    """For each point of `outer` and `inner`, the stores are done. Reductions run over `inner`."""

    kind: str
    """"pointwise", "reduction", or a template's: "dot", "attention", "scan" or "select"."""
    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    stores: tuple[Store, ...]
    fused: tuple[Tensor, ...]
    notes: tuple[str, ...]
    """Each fusion that was refused, and why."""

    @cached_property
    def scalars(self) -> list[Scalar]:
        return [scalar for store in self.stores for scalar in store.scalars]

    @cached_property
    def loads(self) -> list[Load]:
        return loads_of(*self.scalars)

    @cached_property
    def reads(self) -> frozenset[int]:
        return frozenset(load.tensor for load in self.loads)

    @cached_property
    def writes(self) -> frozenset[int]:
        return frozenset(store.tensor for store in self.stores)
