"""How a kernel's work is shared among its programs."""

from __future__ import annotations

from typing import NamedTuple


class Tiles(NamedTuple):
    """A program's share is `rows` by `columns` elements. In a product, those lie along m and n."""

    rows: int
    columns: int
    depth: int = 1
    """This says how far one trip of a product's loop goes along k."""
    waves: int = 4
    stages: int = 1
    split: int = 1
    """This says how many programs share one sum. A later kernel adds up their parts."""
