"""The kernel in which every lane works by itself."""

from __future__ import annotations

from graphopt.ir.dims import ceildiv, modulo
from graphopt.ir.polynomial import Dim
from graphopt.lowering.codegen.writer import Writer
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.tuning.candidates import VECTOR_BYTES, Tiles
from graphopt.lowering.tuning.profile import Profile


def pointwise(w: Writer, nest: Group, profile: Profile[Dim], tiles: Tiles) -> Dim:
    def store_all() -> None:
        for store in nest.stores:
            w.store(store, nest.outer)

    if len(nest.outer) == 2:
        programs = w.share_out(*zip(nest.outer, [(tiles.rows, 1), (1, tiles.columns)]))
        store_all()
        return programs
    (x,), tile = nest.outer, (tiles.columns,)
    if w.wide or not _has_ragged_end(nest, profile, tiles):
        programs = w.share_out((x, tile))
        store_all()
        return programs
    whole_tiles = f"if program < {w.index(x.extent)} // {tiles.columns}"
    for header, inside in ((whole_tiles, True), ("else", False)):
        with w.block(header):
            w.bind_tile(x, tile, "program", inside=inside)
            store_all()
    return ceildiv(x.extent, tiles.columns)


def _has_ragged_end(nest: Group, profile: Profile[Dim], tiles: Tiles) -> bool:
    """A mask that may end inside a vector makes access narrow, so only the last tile gets it."""
    traits, length = profile.traits, nest.outer[0].extent
    if traits.strided or traits.has_window or (isinstance(length, int) and length < tiles.columns):
        return False
    return modulo(length, VECTOR_BYTES // traits.element_bytes) != 0
