"""Operators that read an image or a signal between its samples."""

import numpy as np
import pytest

import graphopt
from tests.lowering.support import assert_kernels_agree, programs_of
from tests.support import assert_same, make_feed, parse, run


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [
        ("linear", "zeros", 0),
        ("linear", "reflection", 1),
        ("nearest", "reflection", 0),
        ("nearest", "zeros", 1),
        ("cubic", "border", 0),
    ],
)
def test_grid_sample(mode, padding, corners):
    how = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}'
    text = f"(float[N, 3, H, W] x, float[N, P, Q, 2] at) => (y) {{ y = GridSample<{how}>(x, at) }}"
    assert_kernels_agree(parse(text, 20), (2, 5, 7, 4, 6), (1, 2, 9, 30, 3))


def test_grid_sample_of_a_volume_in_float16():
    text = "(float16[1, 2, 3, 4, 5] x, float16[1, 2, 3, 4, 3] at) => (y) { y = GridSample(x, at) }"
    assert_kernels_agree(parse(text, 20), ())


@pytest.mark.parametrize(
    ("opset", "how"),
    [
        (16, ""),
        (16, ', mode = "max", sampling_ratio = 2, coordinate_transformation_mode = "output_half_pixel"'),
        (16, ', mode = "max"'),
        (11, ", sampling_ratio = 1"),
    ],
)  # fmt: skip
def test_roi_align(opset, how):
    model = parse(
        f"""(float[2, 3, H, W] x, float[R, 4] regions, int64[R] images) => (y) {{
        y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5{how}>(x, regions, images) }}""",
        opset,
    )
    regions = np.float32(
        [[1, 2, 9.5, 12], [-9, -5, 30, 41], [4, 4, 4, 4], [8, 9, 3, 2], [0, 0, 21, 17]]
    )
    feed = make_feed(model, (9, 11, 5)) | {"regions": regions, "images": np.int64([0, 1, 1, 0, 1])}
    none = feed | {"regions": regions[:0], "images": feed["images"][:0]}
    for program in programs_of(model):
        for each in feed, none:
            assert_same(program.run(each)["y"], run(model, each)[0])
        with pytest.raises(graphopt.BoundsError, match="image"):
            program.run(feed | {"images": np.int64([0, 1, -1, 0, 1])})


@pytest.mark.parametrize("opset", [11, 19])
def test_a_window_that_hangs_over_the_padding_counts_only_the_taps_within(opset):
    how = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1"
    model = parse(f"(float[1, 2, H, W] x) => (y) {{ y = AveragePool<{how}>(x) }}", opset)
    assert_kernels_agree(model, (6, 8), (7, 4))


def test_a_fractional_scale_rounds_each_size_as_float32_does():
    model = parse(
        '(float[1, H, 10] x) => (y) <float[3] by = {1, 0.7, 0.7}> { y = Resize(x, "", by) }'
    )
    assert_kernels_agree(model, (9,), (10,), (30,), (90,), (170,))


@pytest.mark.parametrize(
    ("parts", "node"),
    [
        (1, "DFT<onesided = 1>(x)"),
        (2, "DFT<inverse = 1>(x, long, first)"),
        (2, "DFT(x, short)"),
        (2, "DFT<inverse = 1, onesided = 1>(x)"),
        (2, "DFT<inverse = 1, onesided = 1>(x, long)"),
    ],
)
def test_dft(parts, node):
    constants = "int64 long = {21}, int64 short = {4}, int64 first = {1}"
    model = parse(f"(float[2, M, N, {parts}] x) => (y) <{constants}> {{ y = {node} }}", 20)
    assert_kernels_agree(model, (3, 8), (2, 11), reference=True)


@pytest.mark.parametrize(
    ("parts", "node"), [(1, "STFT(x, step, taper)"), (2, 'STFT<onesided = 0>(x, step, "", size)')]
)
def test_stft(parts, node):
    text = f"(float[B, L, {parts}] x) => (y) <int64 step = {{16}}, int64 size = {{40}}> {{ y = {node} }}"
    model = parse(text, taper=np.hanning(40).astype(np.float32))
    program = assert_kernels_agree(model, (2, 100), (1, 40), reference=True)
    with pytest.raises(graphopt.GraphoptError, match="must hold a frame"):
        program.run(make_feed(model, (1, 39)))
