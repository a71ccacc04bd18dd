"""What fusion produces: the work of one kernel, still in its tensors' own axes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from graphopt.lowering.indexing import Var
from graphopt.lowering.loop_ir import (
    Load,
    Scalar,
    Tensor,
    loads_of,
)
from graphopt.lowering.routines import Part, Store
from graphopt.rocm.limits import MOST_ARGUMENTS

MOST_READS = MOST_ARGUMENTS // 4
"""A kernel reads at most this many tensors, which leaves three arguments for the sizes of each."""


@dataclass(frozen=True, eq=False)
class Group:
    """For each point of `outer` and `inner`, the stores are done. Reductions run over `inner`."""

    kind: str
    """"pointwise", "reduction", or the kind of its template or its routine."""
    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    stores: tuple[Store, ...]
    fused: tuple[Tensor, ...]
    notes: tuple[str, ...]
    """Each fusion that was refused, and why."""
    parts: tuple[Part, ...] = ()
    """A routine's."""

    @cached_property
    def scalars(self) -> list[Scalar]:
        operands = (scalar for part in self.parts for scalar in part.operands.values())
        return [*(scalar for store in self.stores for scalar in store.scalars), *operands]

    @cached_property
    def loads(self) -> list[Load]:
        return loads_of(*self.scalars)

    @cached_property
    def reads(self) -> frozenset[int]:
        return frozenset(load.tensor for load in self.loads)

    @cached_property
    def writes(self) -> frozenset[int]:
        return frozenset(store.tensor for store in self.stores)
