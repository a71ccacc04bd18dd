import numpy as np
import pytest

from tests.lowering.support import assert_kernels_agree
from tests.passes.cases import declines, each, fires, misses
from tests.support import MAX, parse

TIDY = ("whole_gather", "reshape_chain", "same_shape", "same_order")
GRID = """int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}, int64[2] inner = {1, 2}, int64[2] outer = {0, 1}>
    { s = Shape(v) n = Gather(s, zero) m = Gather(s, one) i = Range(zero, n, one) j = Range(zero, m, one)
    rows = Unsqueeze(i, inner) columns = Unsqueeze(j, outer) both = Add(rows, columns) grid = Shape(both)
    r = Expand(rows, grid) c = Expand(columns, grid) p = Unsqueeze(r, last) q = Unsqueeze(c, last)"""
MASK = f"(bool[N, M] x, float[N, M] v) => (y) <{GRID} at = Concat<axis = -1>(p, q) y = GatherND(x, at) }}"
CORNER = MASK.replace("bool[N, M]", "bool[5, 5]")
ROWS = MASK.replace("bool[N, M]", "bool[K, 2]").replace("[N, M]", "[N, 2]")
LISTED = "(float[2, 3, N] x) => (y) { y = GatherND(x, at) }"
PLACES = np.indices((2, 3)).transpose(1, 2, 0)[:, None]
COLUMN = f"""(float[N, M, 3] v, float[N, 1, M] new) => (y) <int64 place = {{-1}}, {GRID}
    e = Expand(place, grid) k = Unsqueeze(e, last) at = Concat<axis = -1>(p, q, k) y = ScatterND(v, at, new) }}"""
SHIFTED = COLUMN.replace("M", "2").replace(
    "y = ScatterND(v, at, new)", "u = Add(new, step) y = ScatterND(v, at, u)"
)
PIXELS = """(float[N, 3, 2, 5] x) => (y) <int64[1] two = {2}, int64[5] down = {1, 1, 2, 1, 1}, int64[5] tall = {0, 6, 2, 1, 5},
    int64[5] across = {1, 1, 1, 3, 1}, int64[4] wide = {0, 6, 6, 5}>
    { u = Unsqueeze(x, two) t = Tile(u, down) r = Reshape(t, tall) e = Expand(r, across) y = Reshape(e, wide) }"""
PLANES = """(float[N, 2, 3, 4] x) => (y) <int64[2] new = {3, 5}, int64[6] twice = {1, 1, 1, 2, 1, 2}, int64[4] large = {0, 2, 6, 8}>
    { u = Unsqueeze(x, new) t = Tile(u, twice) y = Reshape(t, large) }"""
GROUPS = """(float[N, 2, 16] x) => (y) <int64[1] new = {2}, int64[4] thrice = {1, 1, 3, 1}, int64[3] all = {0, 6, 16}>
    { u = Unsqueeze(x, new) e = Expand(u, thrice) y = Reshape(e, all) }"""
ROLL = f"""(float[N, 5, 16] x) => (y) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] end = {{{MAX}}}>
    {{ back = Slice(x, two, end, one) front = Slice(x, zero, two, one) y = Concat<axis = 1>(back, front) }}"""
POSITIONS = """(float[N] x) => (y) <int64[1] zero = {0}, int64[1] axis = {1}, int64[1, 4] places = {2, 0, 3, 1}>
    { n = Shape(x) p = Slice(places, zero, n, axis) y = Gather(table, p) }"""
TABLE = {"weights": {"table": (4, 3)}}
CASES = [
    fires("lookup_before_slice", POSITIONS, "Shape Slice", also=("fold_constants",), **TABLE),
    declines("lookup_before_slice", POSITIONS.replace("{1}", "{-1}"), "from the back", **TABLE),
    declines(
        "lookup_before_slice",
        POSITIONS.replace("3, 1}", "3, 9}").replace(
            "n = Shape(x)", "s = Shape(x) n = Min(s, axis)"
        ),
        "lacks a row",
        **TABLE,
    ),
    fires("gather_by_grid", MASK, "Unsqueeze", also=TIDY),
    fires("gather_by_grid", ROWS, "Shape Gather Range Gather Unsqueeze", also=TIDY),
    fires(
        "gather_by_grid",
        CORNER,
        "Shape Gather Gather Range Range Shape Slice Shape Slice Shape Shape Concat Reshape",
    ),
    declines("gather_by_grid", CORNER, "empty grid", opset=13),
    declines("gather_by_grid", CORNER.replace("(p, q)", "(q, p)"), "in order"),
    declines("gather_by_grid", CORNER.replace("(p, q)", "(p, p)"), "separate axes"),
    declines("gather_by_grid", CORNER.replace("Range(zero, m", "Range(one, m"), "do not count"),
    fires("gather_by_grid", LISTED, "Unsqueeze", weights={"at": PLACES}),
    misses(
        "gather_by_grid", LISTED, unless={"weights": {"at": PLACES}}, weights={"at": PLACES[::-1]}
    ),
    fires("scatter_by_grid", SHIFTED, "Add Reshape Where", weights={"step": np.float32(2)}),
    declines("scatter_by_grid", COLUMN, "may be -0"),
    declines("scatter_by_grid", COLUMN.replace("M, 3]", "M, 40]"), "slower"),
    declines(
        "scatter_by_grid",
        COLUMN.replace("float[N, M, 3] v", "float[N, M] v, float[5, 5, 3] x").replace(
            "ND(v", "ND(x"
        ),
        "all places",
    ),
    fires("repeats_to_resize", PIXELS, "Transpose Resize Transpose"),
    fires("repeats_to_resize", PLANES, "Resize", also=TIDY),
    declines("repeats_to_resize", PIXELS.replace("float[N", "int32[N"), "this type"),
    misses(
        "repeats_to_resize",
        PLANES.replace("3, 5", "2, 5").replace("1, 1, 1, 2, 1, 2", "1, 1, 2, 1, 1, 2"),
        unless={"graph": PLANES},
    ),
    fires("repeats_to_gather", GROUPS, "Gather"),
    declines("repeats_to_gather", GROUPS.replace("16", "4"), "short runs"),
    misses(
        "repeats_to_gather",
        GROUPS.replace("{2}", "{1}").replace("1, 1, 3, 1", "1, 3, 1, 1"),
        unless={"graph": GROUPS},
    ),
    fires("pieces_to_gather", ROLL, "Gather"),
    declines("pieces_to_gather", ROLL.replace("16", "4"), "short runs"),
    declines("pieces_to_gather", ROLL.replace("=> (y)", "=> (y, back)"), "needed anyway"),
]


@each(CASES)
def test_rule(case):
    case.verify()


@pytest.mark.parametrize("text", [MASK, PIXELS], ids=["mask", "upsampling"])
def test_the_result_runs_as_kernels(text):
    assert_kernels_agree(parse(text), (2, 3))
