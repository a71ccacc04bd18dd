"""Lays a tuned table's rows over the cost model's choices for a product."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from graphopt.ir.polynomial import Dim
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.tuning.candidates import Tiles
from graphopt.lowering.tuning.choice import Choice
from graphopt.lowering.tuning.profile import Profile
from graphopt.rocm.tables import Gemm, Row, boundaries, lookup


def convolves(nest: Group) -> bool:
    return any(t.is_template and "Conv" in t.origin.partition(" ")[0] for t in nest.fused)


def gemm_of(nest: Group, profile: Profile[Dim]) -> Gemm | None:
    """A table's name for the kernel, if it is one product whose N and K are known."""
    if nest.kind != "dot" or convolves(nest):
        return None
    (batch, _, n, k), traits = profile.extents, profile.traits
    types = {tensor.factors for tensor in nest.fused if tensor.factors}
    if batch != 1 or len(types) != 1 or not (isinstance(n, int) and isinstance(k, int) and n * k):
        return None
    form = "blockscale" if traits.block else "paired" if traits.accumulators > 1 else "plain"
    return Gemm(n, k, *types.pop(), form)


def dispatch(
    profile: Profile[Dim],
    rows: Mapping[int, Row],
    modelled: Sequence[Choice],
    refused: Collection[Tiles],
) -> tuple[Choice, ...]:
    """A choice for each range of M. A row that the kernel cannot take is passed over."""
    (_, m, n, _), block = profile.extents, profile.traits.block
    assert isinstance(n, int)
    tiles = {size: Tiles(*row.tiles) for size, row in rows.items() if row.tiles}
    usable = {x: rows[x] for x, t in tiles.items() if t not in refused and block % t.depth == 0}
    if not usable or not modelled:
        return tuple(modelled)

    def choice_at(size: int) -> Choice:
        model = next(x for x in modelled if x.limit is None or size <= x.limit)
        row = lookup(usable, size, n)
        return Choice(tiles[row.m] if row else model.tiles, size, model.size, row)

    edges = sorted({*boundaries(usable), *(x.limit for x in modelled if x.limit is not None)})
    ends = [m] if isinstance(m, int) else [*edges, 2 * edges[-1]]
    *ranges, last = (list(same)[-1] for _, same in groupby(map(choice_at, ends), _what_runs))
    return (*ranges, last._replace(limit=None))


def _what_runs(choice: Choice) -> object:
    return choice.tiles, choice.row
