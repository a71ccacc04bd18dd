import numpy as np

from tests.passes.cases import declines, each, fires


def chain(source, middle, target):
    return f"({source}[N] x) => (y) {{ t = Cast<to = {middle}>(x) y = Cast<to = {target}>(t) }}"


CASES = [
    fires("cast_like_known", "(float[N] x, int32 k) => (y) { y = CastLike(k, x) }", "Cast"),
    declines(
        "cast_like_known",
        """(float[N] x, int32 k) => (y) <int64 i = {0}>
        { s = SequenceConstruct(x) t = SequenceAt(s, i) y = CastLike(k, t) }""",
        "not known",
    ),
    fires("cast_chain", chain("float", 11, 1), "Cast"),
    fires("cast_chain", chain("bool", 1, 7), "Cast"),
    fires("cast_chain", chain("int16", 1, 10), "Cast"),
    declines("cast_chain", chain("float", 10, 1), "loses"),
    declines("cast_chain", chain("int32", 1, 6), "loses", feeds=[{"x": np.int32([2**24 + 1])}]),
    declines("cast_chain", chain("int8", 2, 6), "loses"),
    declines("cast_chain", chain("int16", 1, 3), "wrap"),
]


@each(CASES)
def test_rule(case):
    case.verify()
