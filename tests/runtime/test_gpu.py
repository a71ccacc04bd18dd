"""The GPU launcher, against a stand-in for torch.cuda. With a GPU, every other test uses it."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch

import graphopt
from graphopt import timing
from graphopt.parsers.source import Source
from graphopt.runtime import gpu, program
from graphopt.runtime.interpreter import Interpreter
from tests.support import MODELS, assert_same, run

MI300 = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=80)
FEED = dict(np.load(MODELS / "encoder.npz"))


class Graph:
    """As on a GPU, a launch during a capture is recorded and does not run."""

    capturing = None

    def __init__(self):
        self.launches = []

    def replay(self):
        for launch in dict.fromkeys(self.launches):
            launch()


@contextmanager
def capturing(graph, **_):
    Graph.capturing = graph
    yield
    Graph.capturing = None


class Compiled:
    def __init__(self, kernel, _):
        self.kernel, self.known = kernel, {}

    def __getitem__(self, grid):
        def launch(*arguments):
            tensors = [x for x in arguments if torch.is_tensor(x)]
            work = self.known.setdefault(
                tuple(map(id, tensors)),
                lambda: Interpreter().launch(
                    self.kernel, grid[0], tensors, arguments[len(tensors) :]
                ),
            )
            Graph.capturing.launches.append(work) if Graph.capturing else work()

        return launch


@pytest.fixture
def pretended(monkeypatch):
    class Launcher(gpu.GpuLauncher):
        def __init__(self):
            super().__init__()
            self.device = torch.device("cpu")

    cuda = {
        "current_device": lambda: 0,
        "get_device_properties": lambda _: MI300,
        "device": lambda _: nullcontext(),
        "current_stream": Mock(),
        "Event": lambda **_: Mock(elapsed_time=lambda _: 0.1),
        "CUDAGraph": Graph,
        "graph": capturing,
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(gpu, "compile_kernel", Compiled)
    monkeypatch.setattr(program, "GpuLauncher", Launcher)
    for module in (program, timing):
        monkeypatch.setattr(module, "has_gpu", lambda: True)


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
    rocm = gpu.describe_device(MI300, is_rocm=True)
    cuda = gpu.describe_device(
        SimpleNamespace(major=9, minor=0, multi_processor_count=132), is_rocm=False
    )
    assert (rocm.arch, rocm.compute_units, rocm.wave_size) == ("gfx942", 80, 64)
    assert (cuda.arch, cuda.backend, cuda.wave_size) == ("sm90", "cuda", 32)
