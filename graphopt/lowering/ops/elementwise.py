"""Operators that compute each element from the same element of their operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from graphopt.lowering import scalars as s
from graphopt.lowering.context import Context, NoLowering, known, lowers
from graphopt.lowering.indexing import Index
from graphopt.lowering.loop_ir import BOOL, Const, Scalar, Tensor

_HIGHEST_POWER = 16
_PLAIN: dict[str, Callable[..., Scalar]] = {
    "Abs": s.abs_,
    "Add": s.add,
    "And": s.and_,
    "BitwiseAnd": s.and_,
    "BitwiseOr": s.or_,
    "BitwiseXor": s.xor,
    "Ceil": s.ceil,
    "Cos": s.cos,
    "Div": s.div,
    "Equal": s.eq,
    "Erf": s.erf,
    "Exp": s.exp,
    "Floor": s.floor,
    "Greater": lambda a, b: s.lt(b, a),
    "GreaterOrEqual": lambda a, b: s.le(b, a),
    "HardSwish": lambda x: s.mul(x, _hard_sigmoid(x, 1 / 6, 0.5)),
    "IsNaN": s.is_nan,
    "Less": s.lt,
    "LessOrEqual": s.le,
    "Log": s.log,
    "Max": lambda *xs: reduce(s.maximum, xs),
    "Mean": lambda *xs: s.div(reduce(s.add, xs), len(xs)),
    "Min": lambda *xs: reduce(s.minimum, xs),
    "Mish": lambda x: s.mul(x, s.tanh(s.softplus(x))),
    "Mul": s.mul,
    "Neg": s.neg,
    "Not": s.not_,
    "Or": s.or_,
    "PRelu": lambda x, slope: s.select(s.lt(x, 0), s.mul(x, slope), x),
    "Reciprocal": lambda x: s.div(1, x),
    "Relu": lambda x: s.maximum(x, 0),
    "Round": s.round_to_even,
    "Sigmoid": s.sigmoid,
    "Sign": s.sign,
    "Sin": s.sin,
    "Softplus": s.softplus,
    "Softsign": lambda x: s.div(x, s.add(s.abs_(x), 1)),
    "Sqrt": s.sqrt,
    "Sub": s.sub,
    "Sum": lambda *xs: reduce(s.add, xs),
    "Tanh": s.tanh,
    "Where": s.select,
    "Xor": s.xor,
}


def _each(cx: Context, function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    readers = [cx.broadcast(operand) for operand in operands]
    return cx.pointwise(lambda index: function(*(read(index) for read in readers)))


@lowers(*_PLAIN)
def plain(cx: Context, *operands: Tensor) -> Tensor:
    if cx.node.op_type == "Erf" and not cx.dtype.is_floating_point():
        raise NoLowering("it has no kernel for integers")
    return _each(cx, _PLAIN[cx.node.op_type], *operands)


@lowers("Cast", "CastLike")
def cast(cx: Context, x: Tensor, *_: Tensor) -> Tensor:
    return _each(cx, lambda v: s.cast(v, cx.dtype), x)


@lowers("Mod")
def mod(cx: Context, a: Tensor, b: Tensor) -> Tensor:
    if cx.dtype.is_floating_point():
        raise NoLowering("a GPU's float remainder is not exact")
    return _each(cx, s.rem if cx.attr("fmod", 0) else s.floored_rem, a, b)


@lowers("Pow")
def power(cx: Context, x: Tensor, _: Tensor) -> Tensor:
    exponent = known(cx.facts.scalar(cx.node.inputs[1]), "the exponent")
    whole = (
        math.isfinite(exponent) and exponent == int(exponent) and abs(exponent) <= _HIGHEST_POWER
    )
    if not (whole or abs(exponent) == 0.5) or not (
        x.dtype.is_floating_point() or (whole and exponent >= 0)
    ):
        raise NoLowering("the exponent is not a small whole number or a half")

    def raised(v: Scalar) -> Scalar:
        factors = [v] * abs(int(exponent)) if whole else [s.sqrt(v)]
        result = reduce(s.mul, factors) if factors else Const(v.dtype, 1)
        return s.div(1, result) if exponent < 0 else result

    return _each(cx, raised, x)


@lowers("Clip")
def clip(cx: Context, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    def element(index: Index) -> Scalar:
        value = x.load(index)
        for limit, bound, name in ((s.maximum, low, "min"), (s.minimum, high, "max")):
            if bound is not None:
                value = limit(value, cx.reshape(bound, ()).load(()))
            elif cx.attr(name) is not None:
                value = limit(value, cx.attr(name))
        return value

    return cx.pointwise(element)


@lowers("IsInf")
def is_infinite(cx: Context, x: Tensor) -> Tensor:
    signs = [
        sign for sign, name in ((1, "positive"), (-1, "negative")) if cx.attr(f"detect_{name}", 1)
    ]
    never: Scalar = Const(BOOL, False)
    return _each(cx, lambda v: reduce(s.or_, (s.eq(v, n * math.inf) for n in signs), never), x)


@lowers("LeakyRelu")
def leaky_relu(cx: Context, x: Tensor) -> Tensor:
    return _each(cx, lambda v: s.select(s.lt(v, 0), s.mul(v, cx.attr("alpha", 0.01)), v), x)


@lowers("Elu")
def elu(cx: Context, x: Tensor) -> Tensor:
    return _each(cx, lambda v: s.select(s.lt(v, 0), s.mul(s.expm1(v), cx.attr("alpha", 1.0)), v), x)


@lowers("HardSigmoid")
def hard_sigmoid(cx: Context, x: Tensor) -> Tensor:
    return _each(cx, lambda v: _hard_sigmoid(v, cx.attr("alpha", 0.2), cx.attr("beta", 0.5)), x)


@lowers("Swish")
def swish(cx: Context, x: Tensor) -> Tensor:
    alpha = cx.attr("alpha", 1.0)
    return _each(cx, lambda v: s.mul(v, s.sigmoid(v if alpha == 1 else s.mul(v, alpha))), x)


@lowers("Gelu")
def gelu(cx: Context, x: Tensor) -> Tensor:
    def exact(v: Scalar) -> Scalar:
        return s.mul(s.mul(v, 0.5), s.add(s.erf(s.mul(v, math.sqrt(0.5))), 1))

    def approximate(v: Scalar) -> Scalar:
        """(1 + tanh(u)) / 2 is sigmoid(2u)."""
        cubic = s.mul(v, s.add(s.mul(s.mul(v, v), 0.044715), 1))
        return s.mul(v, s.sigmoid(s.mul(cubic, 2 * math.sqrt(2 / math.pi))))

    return _each(cx, approximate if cx.attr("approximate") == "tanh" else exact, x)


def _hard_sigmoid(x: Scalar, slope: float, offset: float) -> Scalar:
    return s.minimum(s.maximum(s.add(s.mul(x, slope), offset), 0), 1)
