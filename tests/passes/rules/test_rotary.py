from tests.passes.cases import declines, each, fires, misses
from tests.support import make_feed, parse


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


@each(CASES)
def test_rule(case):
    case.verify()
