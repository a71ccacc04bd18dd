"""A feed, with the results that it should give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

Feed = dict[str, Any]


class Case(NamedTuple):
    feed: Feed
    wanted: Mapping[str, Any]
    is_varied: bool = False
    """Such a feed was pushed to reach a branch or a bound, and may be far from any real one."""

    @property
    def size(self) -> int:
        return sum(getattr(value, "size", 1) for value in self.feed.values())
