"""A kernel as the cost model sees it: a few sizes and counts, and nothing of its expressions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from graphopt.ir.dims import minimum
from graphopt.ir.polynomial import Dim, product, total
from graphopt.lowering.access import stride
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.fusion.profit import has_window, operations
from graphopt.lowering.indexing import extents
from graphopt.lowering.layout import largest_load
from graphopt.lowering.loop_ir import (
    Load,
    Scalar,
    Tensor,
    is_product,
    loads_of,
    loop_vars,
    loops_of,
    passes_before,
)
from graphopt.lowering.routines import BAG, BOUNDS, CAUSAL, RECURRENCE

CACHE_LINE = 128
Size = TypeVar("Size", bound=Dim, covariant=True)


class Traits(NamedTuple):
    """What does not depend on sizes."""

    kind: str
    element_bytes: int
    """Of a product's operands; elsewhere of the narrowest tensor that sets the vector width."""
    loads: tuple[int, ...]
    """Tiles loaded: for each operand of a product, or else in all."""
    operations: int
    """On one element; for a product, on one element of each operand."""
    accumulators: int = 1
    passes: int = 1
    """How often a row that does not fit the registers is gone through."""
    fills_rows: bool = True
    """Whether a reduction stores whole rows, and not one value for each."""
    strided: bool = False
    """Whether the main input is not contiguous along the last axis."""
    has_window: bool = False
    interleaved: int = 1
    """How many rows share a cache line of the main input, as GroupNorm's groups do in NHWC."""
    block: int = 0
    """A block-scaled product's: no step along k may be longer."""
    stepwise: bool = False
    """Whether a recurrence must go token by token."""

    @property
    def is_routine(self) -> bool:
        return self.kind in (BAG, BOUNDS, CAUSAL, RECURRENCE)


class Profile(NamedTuple, Generic[Size]):
    traits: Traits
    extents: tuple[Size, ...]
    """dot: batch, m, n, k. attention: heads in all, queries, keys, depth, width. select: rows,
    columns, picks. causal_conv: sequences, tokens, history, channels. linear_attention: heads in
    all, tokens, depth, width. Any other: rows, columns."""
    traffic: Size
    """Bytes moved: each tensor once, or only as much of it as is read."""

    @property
    def flops(self) -> Dim:
        if self.traits.kind == "dot":
            return 2 * self.traits.accumulators * product(self.extents)
        if self.traits.kind == "attention":
            return 2 * product(self.extents[:3]) * total(self.extents[3:])
        return 0

    def at(self, size: Callable[[Dim], int]) -> Profile[int]:
        return Profile(self.traits, tuple(map(size, self.extents)), size(self.traffic))


def profile_of(nest: Group, tensors: Mapping[int, Tensor]) -> Profile[Dim]:
    if nest.parts:
        return _routine_profile(nest, tensors)
    loops, sizes = loops_of(*nest.scalars), {var.name: var.extent for var in nest.outer}
    if nest.kind in ("dot", "attention"):
        products = [loop for loop in loops if nest.kind != "dot" or is_product(loop)] or loops
        sides = 2 if nest.kind == "dot" else 3
        operands = [[loop.args[side] for loop in products] for side in range(sides)]
        traits = Traits(
            nest.kind,
            products[0].args[0].dtype.bitwidth // 8,
            tuple(max(len(loads_of(*side)), 1) for side in operands),
            max(operations(*side) + _conditions(*side) for side in operands),
            len(products),
            block=products[0].block,
        )
        over = extents(products[0].over)
        if nest.kind == "dot":
            shape = sizes["batch"], sizes["m"], sizes["n"], over[0]
            return Profile(traits, shape, _traffic(nest, tensors))
        heads = sizes["batch"] * sizes["head"]
        return Profile(
            traits, (heads, sizes["m"], over[0], over[2], sizes["d"]), _traffic(nest, tensors)
        )
    axes = (*nest.outer, *nest.inner)
    if nest.kind == "select":
        axes = (nest.outer[0], *loops[0].over, nest.outer[1])
    last = axes[1 if nest.kind == "select" else -1]
    main = largest_load(nest, tensors)
    tiled = [load for load in nest.loads if last in load.free]
    stored = [store.tensor for store in nest.stores if last in loop_vars(*store.index)]
    widths = [tensors[n].dtype.bitwidth // 8 for n in (*stored, *(x.tensor for x in tiled))]
    depth = max(passes_before(store.value, last) for store in nest.stores)
    rereads = any(passes_before(s.value, last) == depth for s in nest.stores if s.tensor in stored)
    traits = Traits(
        nest.kind,
        min(widths, default=4),
        (max(len(tiled), 1),),
        operations(*nest.scalars) + _conditions(*nest.scalars),
        len(stored) + sum(3 if loop.kind == "deviation" else 1 for loop in loops),
        max(depth + rereads, 1),
        rereads,
        main is not None and stride(tensors[main.tensor].offset(main.index), last) > 1,
        has_window(*nest.scalars),
        _rows_in_a_line(nest, main, tensors),
    )
    return Profile(traits, (1,) * (len(axes) == 1) + extents(axes), _traffic(nest, tensors))


def _routine_profile(nest: Group, tensors: Mapping[int, Tensor]) -> Profile[Dim]:
    part, width = nest.parts[0], tensors[nest.stores[0].tensor].dtype.bitwidth // 8
    sizes = extents(part.axes) if nest.kind in (CAUSAL, RECURRENCE) else (1, 1)
    if nest.kind == RECURRENCE:
        sizes = sizes[0] * sizes[1], *sizes[2:4], sizes[-1]
    stepwise = "key_decay" in part.operands or len(part.results) > 2
    return Profile(
        Traits(nest.kind, width, (1,), 1, stepwise=stepwise), sizes, _traffic(nest, tensors)
    )


def _rows_in_a_line(nest: Group, main: Load | None, tensors: Mapping[int, Tensor]) -> int:
    if main is None or not nest.inner:
        return 1
    step = stride(tensors[main.tensor].offset(main.index), nest.outer[0]) * main.dtype.bitwidth // 8
    return 1 << (CACHE_LINE // step).bit_length() - 1 if 0 < step < CACHE_LINE else 1


def _conditions(*roots: Scalar) -> int:
    return len({condition for load in loads_of(*roots) for condition in load.where})


def _traffic(nest: Group, tensors: Mapping[int, Tensor]) -> Dim:
    touched: dict[int, Dim] = defaultdict(int)
    for load in nest.loads:
        touched[load.tensor] += product(extents(sorted(load.free)))
    read = (minimum(count, product(tensors[n].shape)) for n, count in touched.items())
    written = (product(extents(sorted(loop_vars(*store.index)))) for store in nest.stores)
    counts = (*zip(touched, read), *zip((store.tensor for store in nest.stores), written))
    return total(count * (tensors[n].dtype.bitwidth // 8) for n, count in counts)
