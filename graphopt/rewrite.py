"""For writing rules of your own. `docs/extending.md` has an example."""

from graphopt.passes.builder import Builder
from graphopt.passes.rule import Decline, Exactness, Rule, rule

__all__ = ["Builder", "Decline", "Exactness", "Rule", "rule"]
