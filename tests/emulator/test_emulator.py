"""Hand-written Triton kernels against NumPy, so that the emulator itself can be trusted."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import graphopt
import graphopt.ops
from tests.emulator import ARCHS, Executable, KernelFault, NotEmulated, emulated
from tests.emulator.translate import translate

pytestmark = pytest.mark.emulator
TYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
NAMES = {dtype: name for name, dtype in TYPES.items()}
OCP, FNUZ = ("fp8e4nv", "fp8e5"), ("fp8e4b8", "fp8e5b16")
FLOAT8S = [
    (arch, kind)
    for arch, kinds in {"gfx942": FNUZ, "gfx950": OCP, "gfx1201": OCP}.items()
    for kind in kinds
]
ALIGNED, SMALL = ["tt.divisibility", 16], ["tt.pointer_range", 32]

each_arch = pytest.mark.parametrize("arch", ARCHS)
each_wave_size = pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
each_addressing = pytest.mark.parametrize("buffers", [True, False], ids=["buffer", "global"])


def launch(
    kernel: Any,
    arch: str,
    *arguments: Any,
    grid: tuple[int, ...] = (1,),
    buffers: bool = True,
    read_only: tuple[str, ...] = (),
    **options: Any,
) -> str:
    """Gives the assembly. Options in capitals are the kernel's constants."""
    constants = {name: options.pop(name) for name in list(options) if name.isupper()}
    kinds = [f"*{NAMES[x.dtype]}" if torch.is_tensor(x) else "i32" for x in arguments]
    signature = dict(zip(kernel.arg_names, kinds + ["constexpr"] * len(constants), strict=True))
    hints = {(i,): [ALIGNED] + [SMALL] * buffers for i, x in enumerate(kinds) if x[0] == "*"}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, hints),
        GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32),
        {"enable_fp_fusion": True} | options,
    )
    Executable(compiled).run(grid, arguments, read_only)
    return compiled.asm["amdgcn"]


def normal(*shape: int, kind: str = "fp32", seed: int = 0) -> torch.Tensor:
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    values = (values * 40).clip(-128, 127) if kind[0] == "i" else values
    return torch.tensor(values).to(TYPES[kind])


def doubles(tensor: torch.Tensor) -> np.ndarray:
    return tensor.double().numpy()


def assert_close(got: torch.Tensor, want: np.ndarray, tolerance: float = 2e-6) -> None:
    np.testing.assert_allclose(doubles(got), want, rtol=0, atol=tolerance * abs(want).max())


@triton.jit
def matmul(a, b, c, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, HOW: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros([M, N], c.dtype.element_ty)
    for step in range(steps):
        left = tl.load(a + m * steps * K + step * K + k[None, :])
        right = tl.load(b + (step * K + k[:, None]) * N + n)
        total = tl.dot(left, right, total, input_precision=HOW, out_dtype=c.dtype.element_ty)
    tl.store(c + m * N + n, total)


def check_matmul(arch: str, left: str, right: str, tile: tuple[int, ...], **options: Any) -> str:
    (m, n, k), steps, how = tile, 3, options.pop("how", "ieee")
    a, b = normal(m, steps * k, kind=left), normal(steps * k, n, kind=right, seed=1)
    c = torch.zeros(m, n, dtype=TYPES[{"i8": "i32", "fp64": "fp64"}.get(left, "fp32")])
    assembly = launch(matmul, arch, a, b, c, steps, M=m, N=n, K=k, HOW=how, num_warps=2, **options)
    tolerance = 3e-3 if how == "tf32" else {"i8": 0, "fp64": 1e-14}.get(left, 2e-6)
    assert_close(c, doubles(a) @ doubles(b), tolerance)
    return assembly


@pytest.mark.parametrize(
    ("arch", "kind", "size"),
    [
        (arch, kind, size)
        for arch, kind in [(a, k) for a in ARCHS for k in ("fp16", "bf16", "fp32", "fp64", "i8")]
        + FLOAT8S
        for size in ((16, 32) if arch.startswith("gfx9") and kind != "fp64" else (16,))
    ],
)
def test_dot(arch: str, kind: str, size: int) -> None:
    depth = 128 if TYPES[kind].itemsize == 1 else 32
    assembly = check_matmul(arch, kind, kind, (32, 64, depth), matrix_instr_nonkdim=size)
    if arch.startswith("gfx9"):
        assert "v_mfma" in assembly and f"_{size}x{size}x" in assembly
    else:
        assert ("v_wmma" in assembly) == (kind not in ("fp32", "fp64"))


@pytest.mark.parametrize(("arch", "kinds"), [("gfx942", FNUZ), ("gfx950", OCP), ("gfx1201", OCP)])
def test_dot_of_two_kinds_of_float8(arch: str, kinds: tuple[str, str]) -> None:
    check_matmul(arch, *kinds, (32, 32, 32), matrix_instr_nonkdim=16)


@each_arch
@pytest.mark.parametrize("kind", ["fp16", "bf16", "i8"])
def test_dot_too_small_for_matrix_instructions(arch: str, kind: str) -> None:
    check_matmul(arch, kind, kind, (2, 8, 8))


@pytest.mark.parametrize(("arch", "how"), [("gfx942", "tf32"), ("gfx1100", "bf16x6")])
def test_dot_in_pieces(arch: str, how: str) -> None:
    check_matmul(arch, "fp32", "fp32", (32, 32, 32), how=how)


def test_dot_copied_to_lds_without_buffers() -> None:
    assert "global_load_lds" in check_matmul("gfx950", "fp16", "fp16", (64, 64, 64), buffers=False)


@triton.jit
def scaled_matmul(a, a_scale, b, b_scale, c, LEFT: tl.constexpr, DEPTH: tl.constexpr):
    line, blocks = tl.arange(0, 32), tl.arange(0, 4)[None, :]
    left = tl.load(a + line[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :])
    right = tl.load(b + tl.arange(0, 128)[:, None] * 32 + line[None, :])
    left_scale = tl.load(a_scale + line[:, None] * 4 + blocks)
    right_scale = tl.load(b_scale + line[:, None] * 4 + blocks)
    product = tl.dot_scaled(left, left_scale, LEFT, right, right_scale, "e5m2")
    tl.store(c + line[:, None] * 32 + line[None, :], product)


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize("left", ["e4m3", "e2m1"])
def test_scaled_dot(left: str, size: int) -> None:
    random = np.random.default_rng(0)
    if left == "e4m3":
        a_values = doubles(a := normal(32, 128, kind="fp8e4nv"))
    else:
        codes = random.integers(0, 16, (32, 128), np.uint8)
        a = torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4)
        a_values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    b, c = normal(128, 32, kind="fp8e5"), torch.zeros(32, 32)
    scales = [torch.tensor(random.integers(124, 131, (32, 4), np.uint8)) for _ in "ab"]
    options = {"LEFT": left, "DEPTH": a.shape[1], "matrix_instr_nonkdim": size, "num_warps": 2}
    assert "mfma_scale" in launch(scaled_matmul, "gfx950", a, scales[0], b, scales[1], c, **options)
    a_factor, b_factor = (2 ** (doubles(x) - 127).repeat(32, 1) for x in scales)
    assert_close(c, (a_values * a_factor) @ (doubles(b) * b_factor.T))


@triton.jit
def across_lanes(x, out, M: tl.constexpr, N: tl.constexpr):
    m, n = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    tile, place = tl.load(x + m * N + n), out + m * N + n
    tl.store(place, tl.sum(tile, 0)[None, :])
    tl.store(place + M * N, tl.max(tile, 1)[:, None])
    tl.store(place + 2 * M * N, tl.sum(tile))
    tl.store(place + 3 * M * N, tl.argmin(tile, 1)[:, None])
    tl.store(place + 4 * M * N, tl.cumsum(tile, 0))
    tl.store(place + 5 * M * N, tl.cumsum(tile, 1, reverse=True))
    tl.store(out + 6 * M * N + tl.trans(n) * M + tl.trans(m), tl.trans(tile))


@each_arch
@pytest.mark.parametrize(("kind", "shape"), [("fp32", (16, 64)), ("i64", (2, 256))])
def test_reductions_scans_and_transposes(arch: str, kind: str, shape: tuple[int, int]) -> None:
    x, out = normal(*shape, kind=kind), torch.zeros(7, *shape, dtype=TYPES[kind])
    launch(across_lanes, arch, x, out, M=shape[0], N=shape[1])
    v = doubles(x)
    wanted = [v.sum(0), v.max(1)[:, None], v.sum(), v.argmin(1)[:, None], v.cumsum(0)]
    wanted += [v[:, ::-1].cumsum(1)[:, ::-1], v.T.reshape(shape)]
    for got, want in zip(out, wanted, strict=True):
        assert_close(got, np.broadcast_to(want, shape))


@triton.jit
def functions(x, out):
    i = tl.arange(0, 256)
    v = tl.load(x + i)
    results = (tl.exp(v), tl.log(v), tl.sqrt(v), tl.rsqrt(v), tl.erf(v), tl.sin(v * 1048576.0))
    for index in tl.static_range(6):
        tl.store(out + index * 256 + i, results[index])
    tl.store(out + 6 * 256 + i, tl.cos(v * 2.0**100))


@each_wave_size
@pytest.mark.parametrize(("kind", "tolerance"), [("fp32", 5e-7), ("fp64", 2e-15)])
def test_functions(arch: str, kind: str, tolerance: float) -> None:
    x, out = normal(256, kind=kind).abs(), torch.zeros(7, 256, dtype=TYPES[kind])
    # Fusion reaches into AMD's library too, and spoils its reduction of large float64 angles.
    launch(functions, arch, x, out, enable_fp_fusion=kind == "fp32")
    v = doubles(x)
    wanted = [np.exp(v), np.log(v), np.sqrt(v), v**-0.5, np.vectorize(math.erf)(v)]
    for got, want in zip(out, [*wanted, np.sin(v * 2**20), np.cos(v * 2.0**100)], strict=True):
        assert_close(got, want, tolerance)


@triton.jit
def convert(x, out):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.parametrize(
    ("arch", "kind"), [(a, k) for a in ARCHS for k in ("fp16", "bf16")] + FLOAT8S
)
def test_conversions(arch: str, kind: str) -> None:
    """Every float16 in the type's range, which has all the ties too, and then every code."""
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16).float()
    x = every.where(every.abs() <= torch.finfo(TYPES[kind]).max, 1)
    narrow, wide = torch.empty_like(x, dtype=TYPES[kind]), torch.empty_like(x)
    launch(convert, arch, x, narrow, grid=(64,))
    launch(convert, arch, narrow, wide, grid=(64,))
    want = x.to(TYPES[kind])
    assert torch.equal(narrow.view(torch.uint8), want.view(torch.uint8))
    assert torch.equal(wide, want.float())


@triton.jit
def integers(x, y, out, count):
    i = tl.arange(0, 64)
    a, b = tl.load(x + i, i < count), tl.load(y + i, i < count)
    tl.store(out + i, a.to(tl.int32) // b, i < count)


def test_masked_lanes_may_divide_by_zero_and_conversions_saturate() -> None:
    x, y = torch.tensor([-7, 1e20, -1e20, math.nan]), torch.tensor([2, 1, 1, 1], dtype=torch.int32)
    launch(integers, "gfx942", x, y, out := torch.zeros_like(y), 4)
    assert out.tolist() == [-3, 2**31 - 1, -(2**31), 0]


@triton.jit
def tally(x, places, sums, peaks, count):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    v, place = tl.load(x + i, i < count), tl.load(places + i, i < count)
    tl.atomic_add(sums + place, v, i < count, sem="relaxed")
    tl.atomic_max(peaks + place, v.to(tl.int32), i < count, sem="relaxed")


@each_arch
@each_addressing
@pytest.mark.parametrize("kind", ["fp32", "fp16", "bf16", "i64"])
def test_atomics(arch: str, buffers: bool, kind: str) -> None:
    x, places = normal(300, kind="i32") % 7, normal(300, kind="i32", seed=1) % 16
    sums, peaks = torch.zeros(16, dtype=TYPES[kind]), torch.zeros(16, dtype=torch.int32)
    launch(tally, arch, x.to(sums.dtype), places, sums, peaks, 300, grid=(3,), buffers=buffers)
    assert sums.tolist() == np.bincount(places, x).tolist()
    assert peaks.tolist() == [x[places == place].max() for place in range(16)]


@triton.jit
def number_programs(out):
    index = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    index = index * tl.num_programs(0) + tl.program_id(0)
    tl.store(out + index, index)


@each_arch
def test_grid(arch: str) -> None:
    launch(number_programs, arch, out := torch.ones(24, dtype=torch.int32), grid=(2, 3, 4))
    assert out.tolist() == list(range(24))


def test_a_grid_that_hip_refuses() -> None:
    with pytest.raises(KernelFault, match="HIP refuses a grid"):
        launch(number_programs, "gfx942", torch.ones(24, dtype=torch.int32), grid=(1 << 24,))


@triton.jit
def residue(x, out):
    i = tl.arange(0, 256)
    square = tl.load(x + i) * tl.load(x + i)
    tl.store(out + i, square - square)


@each_arch
@pytest.mark.parametrize("fuses", [True, False])
def test_a_product_with_two_uses_is_fused_as_in_the_assembly(arch: str, fuses: bool) -> None:
    x, out = normal(256), torch.ones(256)
    assembly = launch(residue, arch, x, out, enable_fp_fusion=fuses, num_warps=1)
    assert ("_fma" in assembly) == fuses
    assert np.array_equal(doubles(out), fuses * (doubles(x) ** 2 - doubles(x * x)))


@triton.jit
def copy(x, out, source, target, stride):
    i = tl.arange(0, 256)
    tl.store(out + (tl.program_id(0) * stride + target + i), tl.load(x + (source + i)))


@each_wave_size
@each_addressing
@pytest.mark.parametrize(
    ("source", "target", "message"),
    [(1, 0, "load of 4 bytes at byte 1024 of x"), (0, 1, "store of 4 bytes at byte 1024 of out")],
)
def test_out_of_bounds(arch: str, buffers: bool, source: int, target: int, message: str) -> None:
    x, out = normal(512), torch.zeros(512)
    with pytest.raises(KernelFault, match=f"out of bounds: a {message}"):
        launch(copy, arch, x[:256], out[:256], source, target, 0, buffers=buffers)
    assert not out[256:].any()


def test_a_store_to_an_input() -> None:
    with pytest.raises(KernelFault, match="read-only"):
        launch(copy, "gfx942", normal(256), normal(256), 0, 0, 0, read_only=("out",))


@each_wave_size
def test_a_negative_buffer_offset_reads_zero(arch: str) -> None:
    x, out = normal(256), torch.ones(256)
    assert "buffer_load" in launch(copy, arch, x, out, -3, 0, 0)
    assert out.tolist() == [0, 0, 0, *x[:-3].tolist()]


@triton.jit
def copy_from_a_multiple(x, out, start):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + (tl.multiple_of(start + tl.program_id(0), 4) + i)))


@each_wave_size
@each_addressing
def test_misalignment(arch: str, buffers: bool) -> None:
    x, out = normal(2048), torch.zeros(1024)
    launch(copy_from_a_multiple, arch, x, out, 4, buffers=buffers)
    assert torch.equal(out, x[4:1028])
    with pytest.raises(KernelFault, match="misaligned: a load at byte 4 of x"):
        launch(copy_from_a_multiple, arch, x, out, 1, buffers=buffers)
    with pytest.raises(KernelFault, match="misaligned: x was promised"):
        launch(copy_from_a_multiple, arch, x[1:], out, 4, buffers=buffers)


@each_wave_size
@each_addressing
def test_race(arch: str, buffers: bool) -> None:
    x, out = normal(256), torch.zeros(512)
    for stride in (256, 0):  # Apart, and then the same values in the same places.
        launch(copy, arch, x, out, 0, 0, stride, grid=(2,), buffers=buffers)
    with pytest.raises(KernelFault, match=r"writes byte 102\d of out, which workgroup 1 writes"):
        launch(copy, arch, x, out, 0, 0, 255, grid=(2,), buffers=buffers)


@triton.jit
def shift(x, out, source, target):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + (target + i), tl.load(x + (source + i)))


@each_wave_size
@pytest.mark.parametrize(("source", "target", "verb"), [(256, 0, "reads"), (0, 256, "writes")])
def test_race_of_a_load_with_a_store(arch: str, source: int, target: int, verb: str) -> None:
    x = normal(768)
    launch(shift, arch, x, x, 0, 0, grid=(2,), read_only=("x",))
    with pytest.raises(KernelFault, match=f"race: it {verb} byte 1024 of out"):
        launch(shift, arch, x, x, source, target, grid=(2,), read_only=("x",))


@triton.jit
def last_one_sums(parts, count, out):
    tl.store(parts + tl.program_id(0), tl.program_id(0))
    if tl.atomic_add(count, 1) == 3:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 4))))


@each_arch
def test_stores_that_are_acquired_do_not_race(arch: str) -> None:
    parts, count, out = (torch.zeros(4, dtype=torch.int32) for _ in range(3))
    launch(last_one_sums, arch, parts, count, out, grid=(4,))
    assert out[0] == 6


@triton.jit
def reverse_in_place(x, WAITS: tl.constexpr):
    i = tl.arange(0, 256)
    values = tl.load(x + 255 - i)
    if WAITS:
        tl.debug_barrier()
    tl.store(x + i, values)


@each_arch
@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_barrier_shows(arch: str, waits: bool) -> None:
    launch(reverse_in_place, arch, x := normal(256), WAITS=waits)
    assert torch.equal(x, normal(256).flip(0)) == waits


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%1 = call i64 @llvm.amdgcn.s.memtime()", "llvm.amdgcn.s.memtime is not emulated"),
        ('call void asm sideeffect "s_endpgm", ""()', "inline assembly"),
        ("call void @llvm.memset.p1.i32(ptr addrspace(1) %0, i8 0, i32 4, i1 false)", "unchecked"),
    ],
)
def test_what_is_unknown_is_refused(line: str, message: str) -> None:
    llir = f"define amdgpu_kernel void @f(ptr addrspace(1) %0) {{\n  {line}\n  ret void\n}}"
    with pytest.raises(NotEmulated, match=message):
        translate(llir, "gfx942", fuses=True)


@each_arch
def test_graphopt_runs_through_it(arch: str) -> None:
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]> '
        "g (float[5,40] a, float[40,24] b) => (float[5,24] y) { p = MatMul(a, b) y = Relu(p) }"
    )
    a, b = normal(5, 40), normal(40, 24)
    with emulated(arch) as emulation:
        program = graphopt.compile(model, backend="triton", fallback=False)
        got = program.run({"a": a.numpy(), "b": b.numpy()})["y"]
        assert (launches := emulation.launches)
        scaled = graphopt.ops.causal_conv1d(a[None], b[:, :1])
        assert emulation.launches > launches
    assert_close(torch.tensor(got), np.maximum(doubles(a) @ doubles(b), 0))
    assert_close(scaled[0], doubles(a) * doubles(b)[:, 0])
