"""The record of what fired and what declined."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.facts import Facts
from graphopt.ir.nodes import describe
from graphopt.passes.options import Site
from graphopt.passes.sketch import Sketch

_log = logging.getLogger("graphopt.trace")


class Step(NamedTuple):
    site: Site
    node: str

    @property
    def rule(self) -> str:
        return self.site[0]


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    refusals: set[tuple[Site, str]] = field(default_factory=set)
    sketches: dict[str, Sketch] | None = None
    """Of each rule's first rewrite, if they are wanted."""

    def fired(
        self, site: Site, node: ir.Node, facts: Facts, replaced: Iterable[ir.Value]
    ) -> Sketch | None:
        """Call it before the graph changes. A sketch that it returns is to be finished after."""
        self.steps.append(step := Step(site, describe(node)))
        _log.debug("%s fires at %s", step.rule, step.node)
        if self.sketches is None or step.rule in self.sketches:
            return None
        return self.sketches.setdefault(step.rule, Sketch(facts, list(replaced), step.node))

    def declined(self, site: Site, node: ir.Node, reason: str) -> None:
        if (site, reason) not in self.refusals:
            self.refusals.add((site, reason))
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("%s declines at %s: %s", site[0], describe(node), reason)

    def counts(self) -> Counter[str]:
        return Counter(step.rule for step in self.steps)
