"""The interpreter accepts source that the compiler refuses, so each kind of kernel is built too."""

import pytest

from graphopt.rocm.gpus import DEFAULT_GPU, GPUS, Gpu
from graphopt.rocm.toolchain import compile_kernel, resources_of
from tests.lowering.support import plan_of
from tests.random_graphs import Generator
from tests.support import parse

LAYER = parse(
    """(float16[B, 2, S, 32] q, bool[S, S] mask) => (y, top) <int64[1] last = {-1}> {
        a = Attention(q, q, q, mask) t = Transpose<perm = [0, 1, 3, 2]>(q) p = MatMul(a, t) e = Tanh(p)
        top = ReduceMax(e, last) s = Softmax(e) y = Concat<axis = 2>(s, e) }""",
    24,
)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_each_kind_of_kernel_fits_each_gpu(gpu):
    kernels = [launch.fast for launch in plan_of(LAYER, gpu).launches]
    assert {kernel.name.partition("_")[0] for kernel in kernels} == {
        "attention",
        "gemm",
        "reduction",
        "pointwise",
    }
    for kernel in kernels:
        resources = resources_of(compile_kernel(kernel, gpu))
        assert resources.spilled_vgprs == 0
        assert resources.lds_bytes <= gpu.lds_bytes
        assert resources.matrix_instructions == kernel.name.startswith(("gemm", "attention"))


def test_kernels_build_for_an_nvidia_gpu_too():
    gpu = Gpu("sm90", 32, 132, 48 << 10, "cuda")
    assert all(
        compile_kernel(launch.fast, gpu).asm["cubin"] for launch in plan_of(LAYER, gpu).launches
    )


@pytest.mark.parametrize("seed", range(30))
def test_both_variants_of_random_kernels_compile(seed):
    for kernel in plan_of(Generator(seed).generate()).kernels.values():
        assert compile_kernel(kernel, DEFAULT_GPU).asm["hsaco"].startswith(b"\x7fELF")
