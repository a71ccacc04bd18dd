"""The record of what fired and what declined."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.nodes import describe
from graphopt.passes.options import Site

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

    def fired(self, site: Site, node: ir.Node) -> None:
        self.steps.append(step := Step(site, describe(node)))
        _log.debug("%s fires at %s", step.rule, step.node)

    def declined(self, site: Site, node: ir.Node, reason: str) -> None:
        if (site, reason) not in self.refusals:
            self.refusals.add((site, reason))
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("%s declines at %s: %s", site[0], describe(node), reason)

    def counts(self) -> Counter[str]:
        return Counter(step.rule for step in self.steps)
