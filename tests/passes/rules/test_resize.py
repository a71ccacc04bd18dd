import pytest

import graphopt
from tests.passes.cases import declines, each, fires, misses
from tests.support import assert_equivalent, make_feed, operators, parse


def resize(node, constants, x="float[1, 1, 3, 4] x", before=""):
    return f"({x}) => (y) <{constants}> {{ {before} t = {node} y = Neg(t) }}"


def by_spec(text):
    """ONNX Runtime copies any Resize that keeps the size, so only onnx.reference can judge."""
    return {"opset": 19, "reference": True, "feeds": [make_feed(parse(text, 19), (2, 3, 4))]}


def mode(name):
    return f'coordinate_transformation_mode = "{name}"'


DYNAMIC, CROP = "float[N, 1, H, W] x", mode("tf_crop_and_resize")
ONES, SAME = "float[4] s = {1, 1, 1, 1}", "int64[4] s = {1, 1, 3, 4}"
ROI = "float[8] roi = {0, 0, 0, 0.25, 1, 1, 0.5, 0.75}"
IDENTITIES = [
    *(
        resize(f'Resize<mode = "{kind}", {mode(name)}>(x, "", s)', ONES, DYNAMIC)
        for kind in ("nearest", "linear", "cubic")
        for name in (
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
        )
    ),
    resize('Resize<mode = "linear">(x, roi, "", s)', f"{SAME}, {ROI}"),
    resize('Resize<axes = [3, 2]>(x, "", "", s)', "int64[2] s = {4, 3}"),
    resize('Resize<axes = [-1]>(x, "", s)', "float[1] s = {1}", DYNAMIC),
    resize('Resize<mode = "linear">(x, "", "", s)', ROI, DYNAMIC, "e = Exp(x) s = Shape(e)"),
    resize('Resize<axes = [2, 3]>(x, "", "", s)', ROI, DYNAMIC, "s = Shape<start = 2>(x)"),
    resize(
        'Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, "", "", s)',
        "int64[2] s = {3, 9}",
    ),
    resize(
        f'Resize<mode = "linear", {CROP}>(x, roi, "", s)',
        f"{SAME}, float[8] roi = {{0, 0, 0, 0, 1, 1, 1, 1}}",
    ),
]
NOT_IDENTITIES = {
    resize('Resize<mode = "linear">(x, "", s)', "float[4] s = {1, 1, 1.1, 1.1}"): ("1.1", "1"),
    resize('Resize<axes = [3, 2]>(x, "", "", s)', "int64[2] s = {3, 4}"): ("[3, 2]", "[2, 3]"),
    resize(
        'Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_smaller">(x, "", "", s)',
        "int64[2] s = {3, 8}",
    ): ("3, 8", "3, 4"),
    resize(
        'Resize(x, "", "", s)', ROI, "float[1, 1, ?, ?] x, float[1, 1, ?, ?] v", "s = Shape(v)"
    ): ("?, ?", "H, W"),
    resize(
        f'Resize<mode = "linear", {CROP}>(x, roi, "", s)', f"{SAME}, {ROI}"
    ): "region of interest",
}
EMPTY, DOUBLE = "float[0] none = {}", "float[4] s = {1, 1, 2, 2}"
FOR_NN = resize(
    f'Resize<nearest_mode = "ROUNDING", {mode("tf_half_pixel_for_nn")}>(x, none, s)',
    f"{ONES}, {EMPTY}",
)
TIMES = resize(
    'Resize<mode = "linear">(x, "", "", s)',
    "int64[4] k = {1, 1, 2, 3}",
    DYNAMIC,
    "h = Shape(x) s = Mul(h, k)",
)
CASES = [
    *(
        fires("identity_resize", text, "Neg", also=("identity",), **by_spec(text))
        for text in IDENTITIES
    ),
    *(
        (declines if isinstance(why, str) else misses)(
            "identity_resize", text, why, **by_spec(text)
        )
        for text, why in NOT_IDENTITIES.items()
    ),
    fires(
        "identity_resize",
        resize("Upsample<scales = [1.0, 1.0, 1.0, 1.0]>(x)", ONES),
        "Neg",
        opset=7,
    ),
    fires("identity_resize", resize("Upsample(x, s)", ONES), "Neg", opset=9),
    fires("identity_resize", resize("Resize(x, s)", ONES), "Neg", opset=10),
    fires(
        "identity_resize", resize("Resize(x, none, none, s)", f"{SAME}, {EMPTY}"), "Neg", opset=11
    ),
    fires("identity_resize", FOR_NN.replace("ROUNDING", "floor"), "Neg", opset=11),
    declines(
        "identity_resize", FOR_NN.replace("ROUNDING", "round_prefer_ceil"), "half a pixel", opset=11
    ),
    misses("identity_resize", resize("Resize(x, s)", DOUBLE), unless=("2, 2}", "1, 1}"), opset=10),
    misses(
        "identity_resize",
        resize("Resize(x, roi, s)", f"{DOUBLE}, float[8] roi = {{1, 1, 1, 1, 1, 1, 1, 1}}"),
        unless=("{1, 1, 2, 2}", "{1, 1, 1, 1}"),
        opset=13,
    ),
    fires(
        "drop_resize_roi",
        resize("Resize(x, roi, s)", DOUBLE, "float[1, 1, 3, 4] x, float[8] r", "roi = Abs(r)"),
        "Resize Neg",
    ),
    fires(
        "drop_resize_roi", resize("Resize(x, roi, s)", f"{DOUBLE}, {ROI}"), "Resize Neg", opset=11
    ),
    declines(
        "drop_resize_roi",
        resize(f"Resize<{CROP}>(x, roi, s)", f"{DOUBLE}, {ROI}"),
        "reads the region",
    ),
    misses(
        "drop_resize_roi",
        resize("Resize(x, s)", DOUBLE),
        unless={
            "graph": "(float[1, 1, 3, 4] x) => (y) <float[4] s = {1, 1, 2, 2}, float[8] roi = {0, 0, 0, 0, 1, 1, 1, 1}> { y = Resize(x, roi, s) }",
            "opset": 13,
        },
        opset=10,
    ),
    fires("resize_by_scales", TIMES, "Resize Neg"),
    declines(
        "resize_by_scales",
        TIMES.replace("Mul", "Add").replace("1, 1, 2", "0, 0, 2"),
        "whole multiple",
    ),
]


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller", "stretch"])
def test_the_folded_shape_of_a_resize_follows_axes_and_aspect_policy(policy):
    before = parse(
        f"""(float[1, 1, 2, 4] x) => (y) <int64[2] s = {{6, 4}}>
        {{ t = Resize<axes = [3, 2], keep_aspect_ratio_policy = "{policy}">(x, "", "", s) y = Shape(t) }}""",
        19,
    )
    after = graphopt.optimize(before, check=False)
    assert operators(after) == ""
    assert_equivalent(before, after)


def test_the_weights_of_a_dropped_region_go_with_it():
    before = parse(resize("Resize(x, roi, s)", f"{DOUBLE}, {ROI}"))
    (kept,) = graphopt.optimize(before).graph.initializer
    assert kept.name == "s"


@each(CASES)
def test_rule(case):
    case.verify()
