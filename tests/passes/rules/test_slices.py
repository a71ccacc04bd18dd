from tests.passes.cases import declines, each, fires, misses
from tests.support import MAX


def cut(body, x="float[N, 4] x", outputs="y"):
    numbers = {"k0": 0, "k1": 1, "k2": 2, "k3": 3, "back": -1, "top": MAX, "bottom": -MAX - 1}
    constants = ", ".join(f"int64[1] {name} = {{{number}}}" for name, number in numbers.items())
    return f"({x}) => ({outputs}) <{constants}> {{ {body} }}"


CASES = [
    fires("slice_chain", cut("t = Slice(x, k1, top, k0) y = Slice(t, k1, top, k0, k2)"), "Slice"),
    fires(
        "slice_chain",
        cut("t = Slice(x, back, bottom, k0, back) y = Slice(t, k1, back, k1)"),
        "Slice",
    ),
    fires("slice_chain", cut("t = Slice(x, k0, back, k1) y = Slice(t, back, top, k1)"), "Slice"),
    fires(
        "slice_chain",
        "(float[N] x) => (y) { t = Slice<starts = [1], ends = [4]>(x) y = Slice<starts = [1], ends = [9]>(t) }",
        "Slice",
        opset=9,
    ),
    declines(
        "slice_chain",
        cut("t = Slice(x, top, bottom, k0, back) y = Slice(t, k0, back, k0)"),
        "from the back",
    ),
    fires(
        "slices_to_split",
        cut("b = Slice(x, k1, top, k1) a = Gather<axis = 1>(x, k0)", outputs="a, b"),
        "Split",
    ),
    declines(
        "slices_to_split",
        cut("a = Slice(x, k0, k2, k1) b = Slice(x, k1, top, k1)", outputs="a, b"),
        "overlap",
    ),
    declines(
        "slices_to_split",
        cut("a = Slice(x, k0, k1, k1) b = Slice(x, k1, k3, k1)", outputs="a, b"),
        "the end",
    ),
    misses(
        "slices_to_split",
        cut("a = Slice(x, k0, k1, k0) b = Slice(x, k1, top, k0)", outputs="a, b"),
        unless=("[N, 4]", "[2, 4]"),
    ),
    fires(
        "slice_of_concat",
        cut(
            "c = Concat<axis = 0>(v, x) t = Slice(c, k2, top, k0) y = Neg(t)",
            "float[N] x, float[2] v",
        ),
        "Neg",
    ),
    fires(
        "slice_of_mapped_concat",
        cut(
            "c = Concat<axis = 0>(v, x) t = Elu<alpha = 2.0>(c) y = Slice(t, k2, top, k0)",
            "float[N] x, float[2] v",
        ),
        "Elu",
    ),
    declines(
        "slice_of_mapped_concat",
        cut(
            "c = Concat<axis = 0>(x, v) t = Cos(c) y = Slice(t, k2, top, k0)",
            "float[N] x, float[2] v",
        ),
        "whole operand",
    ),
    declines(
        "slice_of_concat",
        cut("c = Concat<axis = 0>(x, v) y = Slice(c, k2, top, k0)", "float[N] x, float[2] v"),
        "whole operand",
    ),
    fires(
        "split_of_concat",
        cut(
            "c = Concat<axis = 1>(x, v) a, b = Split<axis = -1, num_outputs = 2>(c) y = Sub(a, b)",
            "float[N, 2] x, float[N, 2] v",
        ),
        "Sub",
    ),
    declines(
        "split_of_concat",
        cut(
            "c = Concat<axis = 1>(x, v) a, b = Split<axis = 1, num_outputs = 2>(c) y = Sub(a, b)",
            "float[N, 1] x, float[N, 3] v",
        ),
        "not the operands",
    ),
    fires(
        "concat_of_split",
        cut("a, b = Split<axis = 1, num_outputs = 2>(x) c = Concat<axis = -1>(a, b) y = Neg(c)"),
        "Neg",
    ),
    declines(
        "concat_of_split",
        cut("a, b = Split<axis = 1, num_outputs = 2>(x) y = Concat<axis = 0>(a, b)"),
        "axes differ",
    ),
    misses(
        "concat_of_split",
        cut("a, b = Split<axis = 1, num_outputs = 2>(x) y = Concat<axis = 1>(b, a)"),
        unless=("(b, a)", "(a, b)"),
    ),
    fires(
        "flatten_concat",
        cut(
            "c = Concat<axis = 1>(x, x) y = Concat<axis = -1>(e, c, x)",
            "float[N, 2] x, float[N, 0] e",
        ),
        "Concat",
    ),
    fires("flatten_concat", cut("y = Concat<axis = 0>(x, k1, k2)", "int64[1] x"), "Concat"),
    misses(
        "flatten_concat",
        cut(
            "c = Concat<axis = 0>(x, x) n = Neg(x) d = Concat<axis = 0>(n, x) y = Concat<axis = 1>(c, d)"
        ),
        unless=("axis = 0", "axis = 1"),
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
