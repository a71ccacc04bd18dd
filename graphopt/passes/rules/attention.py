"""Scaled dot-product attention."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir import forms
from graphopt.ir.nodes import COMPOSITE_DOMAIN, made_by, operand, use_count
from graphopt.passes.builder import Builder
from graphopt.passes.matching import as_product, both_orders, sole
from graphopt.passes.rule import Decline, Exactness, Outcome, Phase, rule

WIDEST_HEAD = 256


class _Attention(NamedTuple):
    """softmax(scale * query @ keys + mask) @ value, with the keys as columns."""

    query: ir.Value
    keys: ir.Value
    value: ir.Value
    mask: ir.Value | None
    scale: float
    zeroes_nan: bool
    """Whether a row that is masked throughout gives zeros and not NaN."""


@rule(
    "MatMul",
    exactness=Exactness.ROUNDING,
    phase=Phase.FUSE,
    when=lambda b: b.options.target == "triton",
)
def fuse_attention(b: Builder, weights: ir.Value, value: ir.Value) -> Outcome:
    """softmax(scale * Q @ Kᵀ + mask) @ V = Attention(Q, K, V, mask)"""
    found = _match(b, weights, value)
    if found is None:
        return None
    if refusal := _unfit(b, found):
        return refusal
    key = b.Transpose(found.keys, perm=[0, 1, 3, 2])
    attributes = {"scale": float(found.scale), "nan_rows": int(not found.zeroes_nan)}
    inputs = [found.query, key, value, found.mask]
    return b.make("Attention", inputs, attributes, domain=COMPOSITE_DOMAIN)


def _match(b: Builder, weights: ir.Value, value: ir.Value) -> _Attention | None:
    guarded = _without_nan_guard(b, weights)
    softmax = made_by(guarded, "Softmax") if guarded else sole(weights, "Softmax")
    rank = b.rank(weights)
    if softmax is None or not rank or forms.softmax_axes(b, softmax) != (rank - 1,):
        return None
    scores = operand(softmax, 0)
    add = sole(scores, "Add")
    for raw, mask in both_orders(operand(add, 0), operand(add, 1)) if add else [(scores, None)]:
        product, scale = _unscaled(b, raw)
        if use_count(raw) == 1 and (matmul := sole(product, "MatMul")):
            (query, left), (keys, right) = (_unscaled(b, operand(matmul, i)) for i in (0, 1))
            return _Attention(query, keys, value, mask, scale * left * right, guarded is not None)
    return None


def _without_nan_guard(b: Builder, weights: ir.Value) -> ir.Value | None:
    """p, if `weights` is Where(IsNaN(p), 0, p) and nothing else reads p."""
    where = sole(weights, "Where")
    test = where and sole(where.inputs[0], "IsNaN")
    if not where or not test or test.inputs[0] is not where.inputs[2]:
        return None
    inner = operand(where, 2)
    same_shape = b.shape(inner) == b.shape(weights)
    return inner if b.fill(where.inputs[1]) == 0 and use_count(inner) == 2 and same_shape else None


def _unscaled(b: Builder, value: ir.Value) -> tuple[ir.Value, float]:
    product = as_product(b, value)
    plain = len(product.factors) == 1 and not product.divisors
    if plain and b.shape(product.factors[0]) == b.shape(value):
        return product.factors[0], product.coefficient
    return value, 1.0


def _unfit(b: Builder, found: _Attention) -> Decline | None:
    query, keys, value = (b.shape(part) for part in found[:3])
    if not query or not keys or not value or not len(query) == len(keys) == len(value) == 4:
        return Decline("query, key and value are not all [batch, heads, length, size]")
    if not query[:2] == keys[:2] == value[:2] or keys[3] != value[2]:
        return Decline("their batch sizes, head counts or lengths may differ")
    if not all(isinstance(size, int) and 0 < size <= WIDEST_HEAD for size in (query[3], value[3])):
        return Decline(f"a head is dynamic or wider than {WIDEST_HEAD}")
    if not b.computes_fused(found.query):
        return Decline("the fused operator does not take this type")
    mask = () if found.mask is None else b.shape(found.mask)
    # The product with V holds the mask's last size to the number of keys, or to 1.
    if (
        mask is None
        or len(mask) > 4
        or any(size not in (1, own) for size, own in zip(mask[-2::-1], query[2::-1]))
    ):
        return Decline("the mask may enlarge the scores")
    return None
