from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphopt
from graphopt.rocm.toolchain import Kernel
from graphopt.runtime import executor
from graphopt.runtime.gpu import describe_device, has_gpu
from graphopt.runtime.interpreter import Interpreter
from tests.lowering.support import assert_kernels_agree, plan_of
from tests.support import assert_same, parse

ADD = parse("(float[N, 4] x, float[N, 4] v) => (y) { y = Add(x, v) }")
ONES = np.ones((2, 4), np.float32)


def on_triton(text, **options):
    return graphopt.compile(parse(text, **options), backend="triton")


class Recorder(Interpreter):
    def __init__(self):
        self.names = []

    def launch(self, kernel, *arguments):
        self.names.append(kernel.name)
        super().launch(kernel, *arguments)


@pytest.mark.parametrize("backend", ["onnxruntime", "triton"])
def test_outputs_are_of_the_kind_that_was_given(backend):
    program = graphopt.compile(ADD, backend=backend)
    assert_same(program.run({"x": ONES, "v": ONES.tolist()})["y"], 2 * ONES)
    result = program.run({"x": torch.ones(4, 2).T, "v": torch.ones(2, 4, requires_grad=True)})["y"]
    assert torch.equal(result, torch.full((2, 4), 2.0))


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_auto_is_onnx_runtime_and_triton_says_that_it_interprets(caplog):
    assert graphopt.compile(ADD).backend == "onnxruntime"
    assert graphopt.compile(ADD, backend="triton").device == "interpreter"
    assert "interpreter" in caplog.text


@pytest.mark.parametrize("backend", ["onnxruntime", "triton"])
@pytest.mark.parametrize(
    ("feed", "complaint"),
    [
        ({"x": ONES}, "input 'v' is missing"),
        ({"x": ONES, "v": ONES, "w": ONES}, "there is no input 'w'"),
        ({"x": ONES, "v": ONES.astype(np.float64)}, "has type float64, but must be float32"),
        ({"x": ONES, "v": ONES.T}, r"has shape \[4, 2\], but must have \[N, 4\]"),
        ({"x": ONES, "v": ONES[:1]}, "size N is 1 in input 'v', but 2 in input 'x'"),
    ],
)
def test_a_wrong_feed_is_explained(backend, feed, complaint):
    with pytest.raises(graphopt.GraphoptError, match=complaint):
        graphopt.compile(ADD, backend=backend).run(feed)


@pytest.mark.parametrize(
    "node", ["Add(t, v)", "MatMul(t, v)", "Concat<axis = 0>(t, v)", "Reshape(t, s)"]
)
def test_guards_refuse_sizes_that_do_not_fit_before_any_launch(node):
    model = parse(
        f"(float[A, B] x, float[C, D] v) => (t, y) {{ t = Softmax(x) s = Shape(v) [culprit] y = {node} }}"
    )
    recorder = Recorder()
    with pytest.raises(graphopt.GraphoptError, match=r"node 'culprit'|do not broadcast"):
        executor.Executor(plan_of(model), recorder).run(
            {"x": ONES, "v": np.ones((3, 5), np.float32)}
        )
    assert not recorder.names


def test_a_broken_promise_selects_the_general_kernel(monkeypatch):
    recorder, aligned, shifted = Recorder(), torch.ones(2, 4), torch.ones(9)[1:].view(2, 4)
    run = executor.Executor(plan_of(ADD), recorder).run
    results = [run({"x": aligned, "v": aligned}), run({"x": aligned, "v": shifted})]
    monkeypatch.setattr(executor, "SMALL_LIMIT", 32)
    results.append(run({"x": aligned, "v": aligned}))
    assert recorder.names == ["pointwise_0", "pointwise_0_general", "pointwise_0_general"]
    assert all(torch.equal(result["y"], 2 * aligned) for result in results)


def test_a_tensor_that_is_sure_to_pass_2_gib_has_only_the_general_kernel():
    (launch,) = plan_of(parse("(float[65536, 65536] x) => (y) { y = Neg(x) }")).launches
    assert launch.fast is None
    assert "tl.int64" in launch.general.source


def test_an_index_outside_its_table_is_clamped():
    program = on_triton("(int64[N] i) => (y) { y = Gather(w, i) }", w=np.float32([1, 2, 3]))
    assert program.run({"i": np.int64([-1, 2**40, -(2**40)])})["y"].tolist() == [3, 3, 1]


def test_the_interpreter_stops_an_access_out_of_bounds():
    source = "def spill(out):\n    tl.store(out + tl.arange(0, 8), 1.0)\n"
    memory = torch.zeros(8)
    with pytest.raises(Exception, match="outside the kernel's buffers"):
        Interpreter().launch(
            Kernel("spill", source, {"out": "*fp32"}, 4, 1, False), 1, [memory[:7]], []
        )
    assert not memory.any()


def test_outputs_own_their_memory():
    program = on_triton(
        "(float[2] x, float gain = {2}) => (x, w, y) { y = Mul(x, gain) }", w=np.float32([1, 2])
    )
    feed = {"x": np.float32([3, 4])}
    for result in program.run(feed).values():
        result[:] = 0
    assert [value.tolist() for value in program.run(feed).values()] == [[3, 4], [1, 2], [6, 8]]
    assert program.run(feed | {"gain": 3})["y"].tolist() == [9, 12]


def test_operators_with_no_lowering_share_a_partition_and_are_named(caplog):
    model = parse("""(float[N, 4] x) => (y) { e = Exp(x) a = Atan(e) n = Neg(x) b = Atan(n) c = Sinh(b)
        y = Add(a, c) }""")
    assert assert_kernels_agree(model, (3,), fallback=True).fallbacks == {"Atan": 2, "Sinh": 1}
    assert len(plan_of(model).fallbacks) == 1
    assert "2 'Atan' nodes run in ONNX Runtime" in caplog.text
    with pytest.raises(graphopt.UnsupportedError, match="Atan node producing 'a'"):
        graphopt.compile(model, backend="triton", fallback=False)


@pytest.mark.parametrize(
    "body",
    [
        "r = Relu(x) z = NonZero(r) t = Transpose(z) g = GatherND(x, t) y = Softmax(g)",
        "d = Cast<to = 11>(x) e = Sqrt(d) f = Cast<to = 1>(e) y = IsNaN(f)",
        "s = SplitToSequence(x) a = Atan(x) n = Neg(a) t = SequenceInsert(s, n) y = ConcatFromSequence<axis = 0>(t)",
        "a = com.microsoft.Gelu(x) b = Atan(x) n = Neg(b) y = Add(a, n)",
        """e = Exp(x) t = ReduceMax<keepdims = 0>(x) c = Greater(t, w) y = If(c) <
        then_branch = p () => (float[N, 4] r) { r = Add(e, w) }, else_branch = q () => (float[N, 4] r) { r = Neg(x) }>""",
    ],
)
def test_what_kernels_cannot_hold_passes_through_fallbacks(body):
    model = parse(
        f"(float[N, 4] x) => (y) {{ {body} }}", domains=', "com.microsoft": 1', w=np.float32(1.5)
    )
    assert assert_kernels_agree(model, (3,), (1,), (9,), fallback=True).fallbacks


def test_a_device_is_described_from_its_properties():
    rocm = describe_device(
        SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=80),
        is_rocm=True,
    )
    cuda = describe_device(
        SimpleNamespace(major=9, minor=0, multi_processor_count=132), is_rocm=False
    )
    assert (rocm.arch, rocm.compute_units, rocm.wave_size) == ("gfx942", 80, 64)
    assert (cuda.arch, cuda.backend, cuda.wave_size) == ("sm90", "cuda", 32)
