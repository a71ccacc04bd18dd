"""Launches stay within what HIP takes, and kernels reach all of a large tensor."""

import re

import numpy as np
import pytest
import torch

from graphopt import ops
from graphopt.lowering.loop_ir.access import typical
from graphopt.rocm import limits
from graphopt.rocm.gpus import DEFAULT_GPU, GPUS
from graphopt.rocm.toolchain import assembly_of, compile_kernel
from graphopt.runtime.launchers.choice import using_launcher
from graphopt.runtime.launchers.interpreter import Interpreter
from tests.lowering.support import assert_kernels_agree, launches_of, plan_of, programs_of
from tests.support import assert_same, make_feed, parse, run


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("rows", ["float[4, 200000000]", "float16[4, 300000000]", "float[4, N]"])
def test_a_kernel_for_more_than_2_gib_has_no_buffer_access(rows, arch):
    model = parse(f"({rows} x) => (y) {{ y = ReduceSum(x, one) }}", one=np.int64([1]))
    (step,) = plan_of(model, GPUS[arch]).kernel_steps
    launch, *_ = step.pick(lambda size: typical(size, 200_000_000))
    assert not re.search(
        "buffer_(load|store)", assembly_of(compile_kernel(launch.kernel, GPUS[arch]))
    )


@pytest.mark.parametrize("shape", ["80000000, 8, 8", "100000000, 2, 2", "N, 2, 2"])
def test_no_axis_of_a_grid_has_too_many_work_items(shape):
    (step,) = plan_of(
        parse(f"(float16[{shape}] a, float16[{shape}] b) => (y) {{ y = MatMul(a, b) }}")
    ).kernel_steps
    (launch,) = step.pick(size := lambda dim: typical(dim, 100_000_000))
    across, down, _ = limits.grid_of(size(launch.programs), launch.kernel.num_warps)
    assert across * launch.kernel.num_warps * 64 < 2**32
    assert across * down >= size(launch.programs)
    assert "program_id(1)" in launch.kernel.source
    assert "N" in shape or not step.schedules


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, x)",
        "y = Softmax(x)",
        'i = Less(x, half) j = Cast<to = 7>(i) y = ScatterElements<axis = 2, reduction = "add">(x, j, x)',
    ],
)
def test_programs_that_fill_several_rows_of_a_grid_each_run_once(body, monkeypatch, launched):
    monkeypatch.setattr(limits, "_MOST_WORK_ITEMS", 2 * 4 * 64)
    model = parse(f"(float[N, 12, 12] x) => (y) <float half = {{0.5}}> {{ {body} }}")
    assert_kernels_agree(model, (173,))
    assert any(x.programs > 8 and x.name.endswith("_general") for x in launched)


def assert_arguments_fit(kernels):
    assert max(len(kernel.parameters) for kernel in kernels) <= limits.MOST_ARGUMENTS


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_arguments_of_many_tables_fit_4_kib(is_quantized, monkeypatch):
    kernels = []
    monkeypatch.setattr(Interpreter, "launch", lambda _, kernel, *__: kernels.append(kernel))
    table = torch.ones(3, 12, dtype=torch.uint8) if is_quantized else torch.ones(3, 4)
    indices, offsets = [torch.tensor([0, 1])] * 64, [torch.tensor([0])] * 64
    shares = [torch.ones(2)] * 64 if is_quantized else None
    with using_launcher(lambda: Interpreter()):
        ops.embedding_bag(indices, [table] * 64, offsets, mode="sum", per_sample_weights=shares)
    assert_arguments_fit(kernels)


def test_the_most_arguments_fit_4_kib_with_those_that_are_added():
    model = parse("(float[8] x) => (y) { y = Neg(x) }")
    kernel = launches_of(model)[0].kernel
    text = assembly_of(compile_kernel(kernel, DEFAULT_GPU))
    added = int(re.findall(r"kernarg_segment_size: *(\d+)", text)[0]) - 8 * len(kernel.parameters)
    assert 8 * limits.MOST_ARGUMENTS + added <= 4096


@pytest.mark.parametrize("op", ["Concat<axis = 0>", "Sum", "Mean", "Max"])
def test_an_operator_may_have_more_operands_than_a_kernel_has_arguments(op):
    names = [f"x{n}" for n in range(480)]
    model = parse(
        f"({', '.join(f'float[2] {x}' for x in names)}) => (y) {{ y = {op}({', '.join(names)}) }}"
    )
    assert_arguments_fit(plan_of(model).kernels.values())
    feed = make_feed(model, ())
    assert_same([programs_of(model)[0].run(feed)["y"]], run(model, feed))
