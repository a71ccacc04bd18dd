"""The GPU launcher, against a stand-in for torch.cuda. With a GPU, every other test uses it."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import graphopt
from graphopt import timing
from graphopt.parsers.source import Source
from graphopt.runtime import gpu
from tests.support import MODELS, assert_same, run

FEED = dict(np.load(MODELS / "encoder.npz"))


def test_a_program_launches_captures_and_replays(pretended):
    compiled, encoder = (
        graphopt.compile(MODELS / "encoder.onnx"),
        onnx.load(MODELS / "encoder.onnx"),
    )
    assert (compiled.backend, compiled.device) == ("triton", "gfx942")
    for shift in range(4):
        feed = {name: np.roll(value, shift) for name, value in FEED.items()}
        assert_same(list(compiled.run(feed).values()), run(encoder, feed))


def test_bench_measures_each_kernel(pretended):
    timings = timing.bench(Source(MODELS / "encoder.onnx"), FEED, None, 0)
    assert timings.measured
    assert timings.backends["triton"] > 0
    assert sum(figures.seconds for figures in timings.kernels.values()) == pytest.approx(8 * 5e-6)


def test_a_device_is_described_from_its_properties():
    rocm, radeon = (
        gpu.describe_device(
            SimpleNamespace(gcnArchName=name, multi_processor_count=n), is_rocm=True
        )
        for name, n in (("gfx942:sramecc+:xnack-", 80), ("gfx1100", 48))
    )
    assert radeon.name == "gfx1100"
    cuda = gpu.describe_device(
        SimpleNamespace(major=9, minor=0, multi_processor_count=132), is_rocm=False
    )
    assert (rocm.arch, rocm.compute_units, rocm.wave_size) == ("gfx942", 80, 64)
    assert (cuda.arch, cuda.backend, cuda.wave_size) == ("sm90", "cuda", 32)
