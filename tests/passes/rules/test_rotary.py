import graphopt
from tests.lowering.support import assert_kernels_agree
from tests.passes.cases import declines, each, fires, misses
from tests.support import make_feed, operators, parse


def rotated(angles="Concat<axis = -1>(f, f)", x="float[B, 2, S, 4] x", before="", first="Neg(x2)"):
    return f"""({x}, float[1, 1, S, 2] f) => (y, z) <int64[1] k0 = {{0}}, int64[1] k2 = {{2}}, int64[1] k4 = {{4}}, int64[1] last = {{-1}}> {{
        {before} g = Exp(f) a = {angles} cos = Cos(a) sin = Sin(a) x1 = Slice(x, k0, k2, last) x2 = Slice(x, k2, k4, last) n = {first}
        r = Concat<axis = -1>(n, x1) p = Mul(x, cos) q = Mul(r, sin) y = Add(q, p) z = Abs(sin) }}"""


def options(text):
    return {"opset": 23, "feeds": [make_feed(parse(text), sizes) for sizes in ((2, 3), (1, 1))]}


TABLES = "Squeeze Slice Shape Gather Concat Expand"
PACKED = rotated(x="float[B, S, 2, 4] h", before="x = Transpose<perm = [0, 2, 1, 3]>(h)")
UNEQUAL = rotated("Concat<axis = -1>(f, g)")
CASES = [
    fires(
        "fuse_rotary",
        rotated(),
        f"Concat Cos Sin {TABLES} {TABLES} RotaryEmbedding Abs",
        **options(rotated()),
    ),
    fires(
        "fuse_rotary",
        PACKED,
        f"Concat Cos Sin Reshape {TABLES} {TABLES} RotaryEmbedding Reshape Transpose Abs",
        **options(PACKED),
    ),
    declines("fuse_rotary", UNEQUAL, "halves", **options(UNEQUAL)),
    misses(
        "fuse_rotary", rotated(first="Neg(x1)"), unless=("Neg(x1)", "Neg(x2)"), **options(rotated())
    ),
    fires("sign_into_factor", rotated(), "Concat Cos Sin Slice Slice Mul Concat Mul Mul Add Abs"),
    declines("sign_into_factor", rotated().replace("Abs(sin)", "Abs(cos)"), "nothing else shares"),
]
NUMBERS = """int64[1] k0 = {0}, int64[1] k1 = {1}, int64[1] k2 = {2}, int64[1] k4 = {4}, int64[1] last = {-1}, int64 s0 = {0}, int64 s1 = {1},
    int64[4] whole = {0, 0, 0, 4}, int64[5] pairs = {0, 0, 0, 2, 2}, int64[2] sizes = {4, 3}"""
ALTERNATE = "x1 = Slice(x, k0, k4, last, k2) x2 = Slice(x, k1, k4, last, k2)"
STACKED = "u = Unsqueeze({}, last) v = Unsqueeze({}, last) w = Concat<axis = -1>(u, v) {} = Reshape(w, whole)"
DOUBLED = "g = Unsqueeze(f, last) e = Expand(g, k2) a = Reshape(e, whole)"


def interleaved(x="B, 2, S, 4", f="1, 1, S, 2"):
    return f"""(float[{x}] x, float[{f}] f) => (y) <{NUMBERS}> {{ {DOUBLED} cos = Cos(a) sin = Sin(a) {ALTERNATE} n = Neg(x2)
        {STACKED.format("n", "x1", "r")} p = Mul(x, cos) q = Mul(r, sin) y = Add(q, p) }}"""


def by_pair(cut, join):
    return f"""(float[B, 2, S, 4] x, float[S, 2] cos, float[S, 2] sin) => (y) <{NUMBERS}> {{ {cut} a = Mul(x1, cos) b = Mul(x2, sin)
        c = Mul(sin, x1) d = Mul(x2, cos) re = Sub(a, b) im = Add(c, d) {join} }}"""


def turns(text, left):
    return fires("fuse_rotary", text, left, **options(text))


PARTIAL = (
    interleaved("B, 2, S, 7")
    .replace("7] x", "7] head")
    .replace(DOUBLED, f"x, rest = Split<axis = -1>(head, sizes) {DOUBLED}")
    .replace("y = Add(q, p)", "front = Add(q, p) y = Concat<axis = 3>(front, rest)")
)
HALVED = interleaved().replace(DOUBLED, "a = Concat<axis = -1>(f, f)")
ANGLES = f"Unsqueeze Expand Reshape Cos Sin {TABLES} {TABLES}"
AS_GIVEN = "Shape Gather Concat Expand " * 2 + "RotaryEmbedding"
BY_HEAD = interleaved(f="1, 2, S, 2")
CASES += [
    turns(interleaved(), f"{ANGLES} RotaryEmbedding"),
    turns(
        interleaved("B, S, 2, 4", "1, S, 1, 2"),
        f"Unsqueeze Expand Reshape Cos Sin Reshape {TABLES} {TABLES} RotaryEmbedding Reshape",
    ),
    turns(PARTIAL, f"{ANGLES} RotaryEmbedding"),
    turns(
        by_pair(
            "x1 = Slice(x, k0, k2, last) x2 = Slice(x, k2, k4, last)",
            "y = Concat<axis = -1>(re, im)",
        ),
        AS_GIVEN,
    ),
    turns(by_pair(ALTERNATE, STACKED.format("re", "im", "y")), AS_GIVEN),
    turns(
        by_pair(
            "two = Reshape(x, pairs) x1 = Gather<axis = -1>(two, s0) x2 = Gather<axis = -1>(two, s1)",
            STACKED.format("re", "im", "y"),
        ),
        AS_GIVEN,
    ),
    declines("fuse_rotary", HALVED, "halves", **options(HALVED)),
    declines("fuse_rotary", BY_HEAD, "vary by head", **options(BY_HEAD)),
    misses(
        "fuse_rotary",
        interleaved().replace("Neg(x2)", "Neg(x1)"),
        unless=("Neg(x1)", "Neg(x2)"),
        **options(interleaved()),
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()


def test_an_interleaved_rotation_of_a_part_runs_as_kernels_once_fused():
    fused = graphopt.optimize(parse(PARTIAL, 23), check=False)
    assert "RotaryEmbedding" in operators(fused)
    assert_kernels_agree(fused, (2, 3))
