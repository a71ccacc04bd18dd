"""Each special function's error in ulps, over the whole range of each type."""

import math

import numpy as np
import pytest

from tests.lowering.support import programs_of
from tests.support import parse

TYPES = {"float16": np.float16, "float": np.float32, "double": np.float64}
ROUNDED = 0.5001
LIBRARY = 4
"""AMD's and NVIDIA's libraries promise no more than this of some functions."""


def erf(x):
    return np.vectorize(math.erf)(x.astype(np.float64)).astype(x.dtype)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(x, 0)


def elu(x):
    return np.where(x < 0, np.expm1(x), x)


FUNCTIONS = {
    "Acos": (np.acos, LIBRARY),
    "Acosh": (np.acosh, LIBRARY),
    "Asin": (np.asin, LIBRARY),
    "Asinh": (np.asinh, LIBRARY),
    "Atan": (np.atan, LIBRARY),
    "Atanh": (np.atanh, LIBRARY),
    "Celu": (elu, LIBRARY),
    "Cos": (np.cos, LIBRARY),
    "Cosh": (np.cosh, LIBRARY),
    "Elu": (elu, LIBRARY),
    "Erf": (erf, LIBRARY),
    "Exp": (np.exp, LIBRARY),
    "Expm1": (np.expm1, LIBRARY),
    "Log": (np.log, LIBRARY),
    "Log1p": (np.log1p, LIBRARY),
    "Reciprocal": (np.reciprocal, ROUNDED),
    "Round": (np.rint, 0),
    "Selu<alpha = 2.0, gamma = 1.5>": (lambda x: np.where(x < 0, 3, 1.5) * elu(x), LIBRARY),
    "Sigmoid": (sigmoid, LIBRARY),
    "Sin": (np.sin, LIBRARY),
    "Sinh": (np.sinh, LIBRARY),
    "Softplus": (softplus, LIBRARY),
    "Softsign": (lambda x: x / (1 + abs(x)), 1.5),
    "Sqrt": (np.sqrt, ROUNDED),
    "Tan": (np.tan, LIBRARY),
    "Tanh": (np.tanh, LIBRARY),
}
GATES = {
    "Gelu": lambda x: (1 + erf(x / np.sqrt(x.dtype.type(2)))) / 2,
    'Gelu<approximate = "tanh">': lambda x: sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "Mish": lambda x: np.tanh(softplus(x)),
    "Swish": sigmoid,
}
"""Each of these is x times a gate from 0 to 1, and its error is counted in ulps of x."""


def whole_range(dtype, seed=0):
    """Every float16. Of a wider type: all exponents, ordinary sizes, and the hard places."""
    if dtype == np.float16:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype)
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    anywhere = random.integers(0, 256, 8192 * info.bits // 8, np.uint8).view(dtype)
    edges = [
        0,
        0.5,
        1,
        2.5,
        math.pi / 2,
        math.pi,
        1e6 * math.pi,
        info.tiny,
        info.max,
        np.inf,
        np.nan,
    ]
    edges += [
        math.log(info.max),
        math.log(info.max) + math.log(2),
        math.log(info.smallest_subnormal),
    ]
    with np.errstate(all="ignore"):
        near = np.outer(edges, 1 + np.arange(-8, 9) * float(info.eps)).ravel()
        subnormal = np.geomspace(float(info.smallest_subnormal), float(info.tiny), 64)
        ordinary = (random.uniform(0, size, 1024) for size in (1, 8, 110, 750))
        sizes = np.concatenate([near, subnormal, *ordinary]).astype(dtype)
    return np.concatenate([anywhere, sizes, -sizes])


def ulps(got, exact, unit=None):
    """NaN must be where it belongs. An infinity counts as the number after the largest."""
    np.testing.assert_array_equal(np.isnan(got), np.isnan(exact))
    info, known = np.finfo(got.dtype), ~np.isnan(exact)
    beyond = np.ldexp(np.longdouble(1), info.maxexp)
    a, b = (x[known].astype(np.longdouble).clip(-beyond, beyond) for x in (got, exact))
    size = abs(b if unit is None else unit[known]).clip(info.tiny, info.max)
    return float(
        (abs(a - b) / np.ldexp(np.longdouble(1), np.frexp(size)[1] - 1 - info.nmant)).max()
    )


def results(node, kind, **feed):
    ports = ", ".join(f"{kind}[{len(x)}] {name}" for name, x in feed.items())
    model = parse(f"({ports}) => (y) {{ {node} }}", 29)
    return [program.run(feed)["y"] for program in programs_of(model)]


def exactly(function, *operands):
    with np.errstate(all="ignore"):
        return function(*(x.astype(np.longdouble) for x in operands))


def allowed(kind, limit):
    """A float16 is computed in float32, so only its own rounding shows."""
    return min(limit, 0.501) if kind == "float16" else limit


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function(op, kind):
    x, (function, limit) = whole_range(TYPES[kind]), FUNCTIONS[op]
    exact = exactly(function, x)
    for got in results(f"y = {op}(x)", kind, x=x):
        assert ulps(got, exact) <= allowed(kind, limit)
        np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("op", GATES)
def test_a_gated_unit(op, kind):
    x = (x := whole_range(TYPES[kind]))[x != -np.inf]
    exact = exactly(lambda x: x * GATES[op](x), x)
    for got in results(f"y = {op}(x)", kind, x=x):
        assert ulps(got, exact, x) <= allowed(kind, LIBRARY)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    ("op", "function", "limit"), [("Div", np.divide, ROUNDED), ("Pow", np.pow, LIBRARY)]
)
def test_a_function_of_two(op, function, limit, kind):
    with np.errstate(invalid="ignore"):  # A signalling NaN is quieted, as any arithmetic would.
        x = whole_range(TYPES[kind]) * 1
    usual = TYPES[kind]([-np.inf, -3, -1, -0.5, -0.0, 0, 0.3, 1, 2, 7.5, 41, np.inf, np.nan])
    random = np.random.default_rng(0)
    v = np.concatenate(
        [random.permutation(x), random.choice(usual, len(x)), np.tile(usual, len(usual))]
    )
    x = np.concatenate([x, x, usual.repeat(len(usual))])
    for got in results(f"y = {op}(x, v)", kind, x=x, v=v):
        assert ulps(got, exactly(function, x, v)) <= allowed(kind, limit)


@pytest.mark.parametrize("exponent", [0.5, -0.5, 2, 3, -1, 0.75, 40])
def test_a_constant_power(exponent):
    x = whole_range(np.float32)
    for got in results(f"e = Constant<value_float = {exponent:.2f}>() y = Pow(x, e)", "float", x=x):
        assert ulps(got, exactly(lambda x: np.pow(x, np.full_like(x, exponent)), x)) <= LIBRARY
