"""The functions that Triton lacks, composed from those that it has.

Its `libdevice` has them, but not in the interpreter, where they could then never be tested.
"""

from __future__ import annotations

import math
from functools import reduce

from graphopt.lowering.loop_ir import DOUBLE, Const, Scalar
from graphopt.lowering.scalars import (
    abs_,
    add,
    and_,
    cast,
    cos,
    div,
    eq,
    exp,
    floor,
    log,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    or_,
    select,
    sin,
    sqrt,
    sub,
)

_HUGE = 1e9
"""From here on, adding 1 to the square changes nothing."""

MOST_FACTORS = 16
_EXPONENT_BITS = 6


def sigmoid(x: Scalar) -> Scalar:
    return div(1, add(exp(neg(x)), 1))


def expm1(x: Scalar) -> Scalar:
    """Near zero, where exp(x) - 1 would cancel, its series is exact to the type."""
    series: Scalar = Const(x.dtype, 1)
    for order in range(13 if x.dtype == DOUBLE else 7, 1, -1):
        series = add(mul(mul(series, x), 1 / order), 1)
    return select(lt(abs_(x), 0.25), mul(series, x), sub(exp(x), 1))


def log1p(x: Scalar) -> Scalar:
    """Dividing by the rounded sum's excess cancels the rounding error of 1 + x."""
    total = add(x, 1)
    itself = or_(eq(total, 1), eq(x, math.inf))
    return select(itself, x, mul(log(total), div(x, sub(total, 1))))


def softplus(x: Scalar) -> Scalar:
    return add(maximum(x, 0), log1p(exp(neg(abs_(x)))))


def tan(x: Scalar) -> Scalar:
    return div(sin(x), cos(x))


def atan(x: Scalar) -> Scalar:
    """Halving the angle twice leaves it small enough for a short series."""
    size = abs_(x)
    steep = lt(1, size)
    t = select(steep, div(1, size), size)
    for _ in range(2):
        t = div(t, add(sqrt(add(mul(t, t), 1)), 1))
    series: Scalar = Const(x.dtype, 0)
    for power in range(23 if x.dtype == DOUBLE else 11, 0, -2):
        series = sub(1 / power, mul(series, mul(t, t)))
    angle = mul(mul(series, t), 4)
    return _odd(x, select(steep, sub(math.pi / 2, angle), angle))


def asin(x: Scalar) -> Scalar:
    return atan(div(x, sqrt(mul(sub(1, x), add(x, 1)))))


def acos(x: Scalar) -> Scalar:
    return mul(atan(sqrt(div(sub(1, x), add(x, 1)))), 2)


def sinh(x: Scalar) -> Scalar:
    growth = expm1(abs_(x))
    small = mul(add(growth, div(growth, add(growth, 1))), 0.5)
    return _odd(x, select(lt(growth, _HUGE), small, cosh(x)))


def cosh(x: Scalar) -> Scalar:
    root = exp(mul(abs_(x), 0.5))  # exp(x) overflows before its half does.
    return add(mul(mul(root, 0.5), root), div(0.5, mul(root, root)))


def tanh(x: Scalar) -> Scalar:
    decay = expm1(mul(abs_(x), -2))
    return _odd(x, div(neg(decay), add(decay, 2)))


def asinh(x: Scalar) -> Scalar:
    size, square = abs_(x), mul(x, x)
    small = log1p(add(size, div(square, add(sqrt(add(square, 1)), 1))))
    return _odd(x, select(lt(size, _HUGE), small, add(log(size), math.log(2))))


def acosh(x: Scalar) -> Scalar:
    excess = sub(x, 1)
    small = log1p(add(excess, mul(sqrt(excess), sqrt(add(x, 1)))))
    return select(lt(x, _HUGE), small, add(log(x), math.log(2)))


def atanh(x: Scalar) -> Scalar:
    size = abs_(x)
    return _odd(x, mul(log1p(div(mul(size, 2), sub(1, size))), 0.5))


def raised(base: Scalar, exponent: float) -> Scalar:
    """To a constant power."""
    if abs(exponent) == 0.5:
        factors = [sqrt(base)]
    elif abs(exponent) <= MOST_FACTORS and exponent == int(exponent):
        factors = [base] * abs(int(exponent)) or [Const(base.dtype, 1)]
    else:
        return power(base, Const(DOUBLE, exponent))
    return div(1, reduce(mul, factors)) if exponent < 0 else reduce(mul, factors)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    """In float64, since exp multiplies the error of its argument by that argument."""
    x, y = cast(base, DOUBLE), cast(exponent, DOUBLE)
    size = select(or_(eq(y, 0), eq(abs_(x), 1)), 1.0, exp(mul(y, log(abs_(x)))))
    whole = eq(floor(y), y)
    odd = and_(whole, ne(floor(mul(y, 0.5)), mul(y, 0.5)))
    result = select(and_(odd, or_(lt(x, 0), lt(div(1, x), 0))), neg(size), size)
    undefined = and_(and_(lt(x, 0), lt(-math.inf, x)), ne(floor(y), y))
    return cast(select(undefined, math.nan, result), base.dtype)


def integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """Past 63, only the bases 0, 1 and -1 do not overflow, and only the parity matters to them."""
    count = abs_(exponent)
    count = minimum(count, add(and_(count, 1), (1 << _EXPONENT_BITS) - 2))
    factors, square = [], base
    for bit in range(_EXPONENT_BITS):
        factors.append(select(ne(and_(count, 1 << bit), 0), square, 1))
        square = mul(square, square)
    return select(and_(lt(exponent, 0), ne(abs_(base), 1)), 0, reduce(mul, factors))


def _odd(x: Scalar, size: Scalar) -> Scalar:
    return select(lt(x, 0), neg(size), size)
