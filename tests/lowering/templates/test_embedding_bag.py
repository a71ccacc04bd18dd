import re

import ml_dtypes
import numpy as np
import pytest
from triton.runtime.interpreter import InterpreterBuilder

import graphopt
from graphopt.rocm.gpus import GPUS
from graphopt.rocm.toolchain import assembly_of, compile_kernel, fits
from tests.lowering.support import assert_kernels_agree, kinds, launches_of, plan_of
from tests.support import assert_same, make_feed, parse, run

RNG = np.random.default_rng(0)
AXES = "<int64[1] one = {1}, int64[1] two = {2}>"


def codes(dtype, *shape):
    return RNG.integers(0, 256 if dtype == np.uint8 else 8, shape).astype(dtype)


WEIGHTS = {
    "table": (9, 64),
    "bytes": codes(np.uint8, 9, 64),
    "packed": codes(np.uint8, 9, 32),
    "nibbles": codes(ml_dtypes.int4, 9, 64),
    "points": codes(np.uint8, 9, 1),
    "scale": (9,),
    "column": (9, 1),
    "blocks": (9, 2),
}


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Gather(table, i) y = ReduceSum<keepdims = 0>(r, one)",
        "r = Gather(table, i) y = ReduceMean(r, one)",
        "r = Gather(table, i) u = Unsqueeze(share, two) m = Mul(r, u) y = ReduceSum(m, one)",
        "r = Gather(table, i) u = Unsqueeze(share, one) y = MatMul(u, r)",
        "t = DequantizeLinear<axis = 0>(bytes, scale) r = Gather(t, i) y = ReduceSum(r, one)",
        "t = DequantizeLinear<axis = 1, block_size = 32>(nibbles, blocks) r = Gather(t, i) y = ReduceSum(r, one)",
        "q = Gather(bytes, i) c = Cast<to = 1>(q) s = Gather(column, i) r = Mul(c, s) y = ReduceSum(r, one)",
        "r = com.microsoft.GatherBlockQuantized<block_size = 32>(nibbles, i, blocks) y = ReduceSum(r, one)",
        "r = com.microsoft.GatherBlockQuantized<block_size = 32, bits = 4>(packed, i, blocks, points) y = ReduceMean(r, one)",
    ],
)
def test_a_lookup_and_its_sum_are_a_bag(nodes):
    model = parse(
        f"(int64[B, L] i, float[B, L] share) => (y) {AXES} {{ {nodes} }}",
        21,
        ', "com.microsoft": 1',
        **WEIGHTS,
    )
    assert kinds(model).removeprefix("bounds ") == "embedding"
    assert_kernels_agree(model, (3, 11), (70, 1))


def dlrm(count=26):
    ports = ", ".join(f"int64[B, {2 + n % 5}] i{n}" for n in range(count))
    bags = " ".join(
        f"r{n} = Gather(t{n}, i{n}) b{n} = ReduceSum<keepdims = 0>(r{n}, one)" for n in range(count)
    )
    return parse(
        f"""(float[B, 13] dense, {ports}) => (y) {AXES} {{ h = MatMul(dense, bottom) {bags}
            all = Concat<axis = 1>(h, {", ".join(f"b{n}" for n in range(count))}) y = Relu(all) }}""",
        bottom=(13, 16),
        **{f"t{n}": (4 + 3 * n, 16 << n % 3) for n in range(count)},
    )


def test_26_tables_take_one_launch_and_their_check_one_more():
    assert sorted(kinds(dlrm()).split()) == ["bounds", "embedding", "gemm", "pointwise"]
    assert_kernels_agree(dlrm(), (5,), (0,))


@pytest.mark.parametrize(
    "gpu", [gpu for gpu in GPUS.values() if gpu.backend == "hip"], ids=lambda gpu: gpu.arch
)
def test_the_kernels_fit_and_read_rows_128_bits_at_a_time(gpu):
    assert all(fits(kernel, gpu) for kernel in plan_of(dlrm(3), gpu, fits).kernels.values())
    (bags,) = (
        x.kernel for x in launches_of(dlrm(3), gpu, fits) if x.kernel.name.startswith("embedding")
    )
    assert re.search("global_load_(dwordx4|b128)", assembly_of(compile_kernel(bags, gpu)))


@pytest.fixture
def atomics(monkeypatch, no_gpu):
    """Only the interpreter shows each atomic."""
    calls, original = [], InterpreterBuilder.create_atomic_rmw
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_atomic_rmw",
        lambda *x: (calls.append(x[2].data.size), original(*x))[1],
    )
    return calls


def test_a_bad_index_is_an_error_that_costs_one_atomic_a_block(atomics):
    program = graphopt.compile(model := dlrm(2), backend="triton")
    feed = make_feed(model, (700,))
    with pytest.raises(
        graphopt.BoundsError,
        match=r"producing 'r0': index 99 at position 0 does not suit a size of 4; 3,500 are bad",
    ):
        program.run(feed | {name: feed[name] * 0 + 99 for name in ("i0", "i1")})
    assert atomics == [1] * (2 + 3)
    assert_same([program.run(feed)["y"]], run(model, feed))
    assert len(atomics) == 5
    feed["i1"][600, 1] = -8
    with pytest.raises(graphopt.BoundsError) as caught:
        program.run(feed)
    assert (caught.value.count, caught.value.position, caught.value.value) == (1, 1801, -8)


def test_the_faults_of_many_blocks_add_up_and_the_next_run_starts_afresh():
    program, feed = graphopt.compile(model := dlrm(2), backend="triton"), make_feed(model, (700,))
    with pytest.raises(graphopt.BoundsError) as caught:
        program.run(feed | {name: feed[name] * 0 + 99 for name in ("i0", "i1")})
    assert (caught.value.count, caught.value.position, caught.value.value) == (3500, 0, 99)
    assert_same([program.run(feed)["y"]], run(model, feed))


@pytest.mark.parametrize("mode", ["warning", "ignore"])
def test_otherwise_a_bad_index_reads_row_0(mode, caplog):
    feed = make_feed(model := dlrm(2), (3,))
    feed["i0"][1] = 0
    wanted = run(model, feed)
    feed["i0"][1] = 4, 2**40
    assert_same([graphopt.compile(model, backend="triton", bounds=mode).run(feed)["y"]], wanted)
    assert ("index 4 at position 2" in caplog.text) == (mode == "warning")


@pytest.mark.parametrize(
    "node",
    ["GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)", "ScatterND(x, i, v)"],
)
def test_every_operator_with_indices_checks_them(node):
    model = parse(
        f"(float[3, 2] x, int64[2, 2] i, float[2, 2] u, float[2] v) => (y) {{ y = {node} }}"
    )
    with pytest.raises(graphopt.BoundsError, match="index 3 at"):
        graphopt.compile(model, backend="triton").run(
            make_feed(model, ()) | {"i": np.int64([[0, 1], [3, 0]])}
        )


def test_constant_indices_that_are_in_range_need_no_check():
    assert (
        kinds(
            parse("(float[N, 3] x) => (y) <int64[3] i = {2, -3, 2}> { y = Gather<axis = 1>(x, i) }")
        )
        == "pointwise"
    )
