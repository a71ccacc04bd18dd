"""Rule tests as data. Both kinds check the structure, then run the graph before and after."""

from dataclasses import dataclass, field

import onnx
import pytest

from graphopt.backend import prepare
from graphopt.ir.io.serialize import to_proto
from graphopt.parsers.onnx import read_proto
from graphopt.passes.engine.driver import Driver
from graphopt.passes.engine.options import Options
from graphopt.passes.engine.rule import Exactness
from graphopt.passes.engine.trace import Trace
from graphopt.passes.rules import RULES
from graphopt.passes.transforms.rewriting import finish
from tests.support import assert_equivalent, operators, parse

SUPPORT = ("lift_constant", "known_integers", "fold_constants")


@dataclass
class Case:
    rule: str
    graph: str
    fires: bool
    expected: str
    """The operators that are left if it fires; a part of the reason if it declines."""
    opset: int = 18
    domains: str = ""
    weights: dict = field(default_factory=dict)
    target: str = "onnx"
    feeds: list | None = None
    reference: bool = False
    """Judge by onnx.reference, where ONNX Runtime lacks the operator or strays from the spec."""
    also: tuple = ()

    def verify(self):
        before = parse(self.graph, self.opset, self.domains, **self.weights)
        rule, (after, trace) = RULES[self.rule], self._apply(before)
        if self.fires:
            assert self.rule in trace.counts(), trace.refusals
            assert operators(after) == self.expected
        else:
            assert self.rule not in trace.counts()
            reasons = [reason for (name, _), reason in trace.refusals if name == self.rule]
            assert any(self.expected in reason for reason in reasons) or not self.expected, reasons
        onnx.shape_inference.infer_shapes(after, strict_mode=True)
        exact = rule.exactness is Exactness.BITWISE and not self.also
        assert_equivalent(before, after, self.feeds, exact, self.reference)

    def _apply(self, proto):
        model, trace = read_proto(proto), Trace()
        builder = prepare(model, Options(target=self.target))
        builder.infer_graph(model.graph)
        chosen = [r for name, r in RULES.items() if name in (self.rule, *SUPPORT, *self.also)]
        assert Driver(builder, trace).run(r for r in chosen if not r.when or r.when(builder))
        finish(model, builder)
        return to_proto(model), trace


def fires(rule, graph, left, **options):
    return Case(rule, graph, True, left, **options)


def declines(rule, graph, reason="", **options):
    """With no reason, the rule does not see its pattern at all."""
    return Case(rule, graph, False, reason, **options)


def each(cases):
    ids = [f"{case.rule}-{'fires' if case.fires else 'declines'}" for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)
