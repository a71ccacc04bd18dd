from tests.passes.cases import declines, each, fires, misses
from tests.support import MAX


def around(body, constants="", x="float[N, 3] x"):
    return f"({x}) => (y) {f'<{constants}>' if constants else ''} {{ {body} y = Neg(t) }}"


BOUNDS = (
    f"int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] many = {{4}}, int64[1] top = {{{MAX}}}"
)
CASES = [
    fires("identity", around("t = Identity(x)"), "Neg"),
    fires("identity", "(float[N] x) => (y) { t = Neg(x) y = Identity(t) }", "Neg"),
    misses(
        "identity",
        "(float[N] x) => (y) { y = Identity(x) }",
        unless=("y = Identity(x)", "t = Abs(x) y = Identity(t)"),
    ),
    misses(
        "identity",
        "(float[N] x) => (t, y) { t = Neg(x) y = Identity(t) }",
        unless=("(t, y)", "(y)"),
    ),
    fires("inference_dropout", around("t = Dropout(x)"), "Neg"),
    fires(
        "inference_dropout",
        "(float[N] x) => (y, m) { t, m = Dropout(x) y = Neg(t) }",
        "Shape Expand Neg",
    ),
    declines(
        "inference_dropout",
        around("t = Dropout<seed = 1>(x, p, on)", "float p = {0.5}, bool on = {1}"),
        "training",
    ),
    fires("same_shape", around("s = Shape(x) t = Reshape(x, s)"), "Neg"),
    fires("same_shape", around("t = Expand(x, s)", "int64[2] s = {1, 3}"), "Neg"),
    misses(
        "same_shape",
        around("s = Shape(v) t = Expand(x, s)", x="float[?] x, float[?] v"),
        unless=("?", "N"),
    ),
    fires("same_type", around("t = Cast<to = 1>(x)"), "Neg"),
    misses("same_type", around("t = Cast<to = 11>(x)"), unless=("to = 11", "to = 1")),
    fires("same_order", around("t = Transpose<perm = [0, 1]>(x)"), "Neg"),
    misses(
        "same_order",
        around("t = Transpose(x)", x="float[3, 3] x"),
        unless=("Transpose", "Transpose<perm = [0, 1]>"),
    ),
    fires("whole_slice", around("t = Slice(x, zero, top, zero)", BOUNDS), "Neg"),
    fires("whole_slice", around("t = Slice(x, zero, many, one)", BOUNDS), "Neg"),
    fires(
        "whole_slice", around("n = Shape<end = 1>(x) t = Slice(x, zero, n, zero)", BOUNDS), "Neg"
    ),
    misses(
        "whole_slice",
        around("t = Slice(x, zero, many, zero)", BOUNDS),
        unless=("many, zero", "top, zero"),
    ),
    misses(
        "whole_slice",
        around(
            "t = Slice(x, top, low, one, back)",
            BOUNDS + ", int64[1] back = {-1}, int64[1] low = {-9}",
        ),
        unless=("top, low, one, back", "low, top, one, one"),
    ),
    fires("whole_gather", around("t = Gather<axis = 1>(x, i)", "int64[3] i = {0, 1, 2}"), "Neg"),
    misses(
        "whole_gather",
        around("t = Gather<axis = 1>(x, i)", "int64[3] i = {0, 2, 1}"),
        unless=("2, 1}", "1, 2}"),
    ),
    fires("no_padding", around("t = Pad(x, p)", "int64[4] p = {0, 0, 0, 0}"), "Neg"),
    misses(
        "no_padding",
        around("t = Pad(x, p)", "int64[4] p = {0, 1, 0, -1}"),
        unless=("1, 0, -1", "0, 0, 0"),
    ),
    fires("single_operand", around("t = Concat<axis = 0>(x)"), "Neg"),
    misses("single_operand", around("t = Concat<axis = 0>(x, x)"), unless=("x, x", "x")),
    fires("single_piece", around("t = Split<axis = 1, num_outputs = 1>(x)"), "Neg"),
    misses(
        "single_piece",
        around("t, u = Split<axis = 1, num_outputs = 2>(x)"),
        unless=("t, u = Split<axis = 1, num_outputs = 2>", "t = Split<axis = 1, num_outputs = 1>"),
    ),
    fires(
        "unit_reduction", around("t = ReduceMax(x, a)", "int64[1] a = {1}", "int32[N, 1] x"), "Neg"
    ),
    misses(
        "unit_reduction",
        around("t = ReduceMax(x, a)", "int64[1] a = {0}", "int32[N, 1] x"),
        unless=("{0}", "{1}"),
    ),
]
SCALARS = "int64 zero = {0}, int64 one = {1}"
COUNTED = "s = Shape(x) n = Gather(s, zero) i = Range(zero, n, one)"
CASES += [
    fires("whole_gather", around(COUNTED + " t = Gather(x, i)", SCALARS), "Neg"),
    fires(
        "whole_gather",
        around("t = Gather<axis = 1>(x, i)", "int64[1, 3] i = {0, 1, 2}"),
        "Unsqueeze Neg",
    ),
    misses(
        "whole_gather",
        around(COUNTED + " t = Gather(v, i)", SCALARS, "float[N, 3] x, float[M] v"),
        unless=("[M]", "[N]"),
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
