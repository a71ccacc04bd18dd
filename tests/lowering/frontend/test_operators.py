import runpy

import numpy as np
import pytest

import graphopt
from tests.lowering.support import assert_kernels_agree
from tests.support import MAX, ROOT, assert_same, parse

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu""".split()  # noqa: SIM905
CONSTANTS = f"""int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] back = {{-1}}, int64[1] low = {{-{MAX}}},
    int64[2] pair = {{0, 2}}, int64[3] thrice = {{2, 1, 3}}, int64[6] pads = {{0, 1, -1, 2, 0, 3}}, float half = {{0.5}},
    float three = {{3}}, int64[2, 2] picks = {{0, -1, 3, 1}}, int64 start = {{2}}, int64 step = {{3}}, int64[6] rim = {{0, 1, 2, 1, 0, 3}}"""


def model(body, inputs="float[N, M, 4] x", outputs="y", opset=24, **weights):
    return parse(f"({inputs}) => ({outputs}) <{CONSTANTS}> {{ {body} }}", opset, **weights)


@pytest.mark.parametrize("op", UNARY)
def test_unary(op):
    assert_kernels_agree(model(f"y = {op}(x)"), (3, 5))


@pytest.mark.parametrize("op", ["Relu", "Tanh", "Sigmoid", "IsInf", "IsNaN", "Neg", "Softplus"])
def test_nan_and_infinity_come_through(op):
    assert_kernels_agree(model(f"y = {op}(x)"), (3, 5), special=True)


@pytest.mark.parametrize("kind", ["float", "float16", "int32", "int64", "uint8"])
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Max", "Min", "Less", "GreaterOrEqual"])
def test_binary_with_broadcasting(op, kind):
    assert_kernels_agree(model(f"y = {op}(x, v)", f"{kind}[N, 1, 4] x, {kind}[M, 1] v"), (3, 5))


def test_a_dynamic_size_may_turn_out_to_broadcast():
    assert_kernels_agree(
        model("y = Add(x, v)", "float[A, B] x, float[C, D] v"),
        (3, 3),
        (1, 4, 3, 1),
        (2, 1, 1, 1),
        (0, 1, 1, 5),
    )


@pytest.mark.parametrize(
    "body",
    [
        "y = Transpose<perm = [2, 0, 1]>(x)",
        "t = Transpose(x) f = Flatten<axis = 2>(t) y = Transpose(f)",
        "y = Slice(x, back, low, one, back)",
        "t = Slice(x, one, back, zero, two) y = Reshape(t, back)",
        "a, b = Split<axis = 2, num_outputs = 2>(x) n = Neg(a) y = Concat<axis = 1>(b, n, b)",
        "c = Concat<axis = 1>(x, x) y = Reshape(c, back)",
        "y = Pad(x, pads, half)",
        "y = Tile(x, thrice)",
        "y = Gather<axis = 2>(x, picks)",
        "i = Less(x, half) j = Cast<to = 7>(i) y = GatherElements<axis = 2>(x, j)",
        "t = Transpose(x) u = Unsqueeze(picks, two) y = GatherND(t, u)",
        "y = Trilu<upper = 0>(x, one)",
        "s = Shape(x) y = Mul(s, two)",
        "n = Size(x) y = Range(start, n, step)",
        "s = Shape(x) y = ConstantOfShape<value = int32[1] {7}>(s)",
        "s = Shape(x) y = Expand(half, s)",
        "c = Greater(x, half) y = Where(c, x, three)",
        "y = Clip(x, half)",
        "y = Pow(x, three)",
        "i = Cast<to = 7>(x) j = Sub(i, two) q = Div(j, two) r = Mod(j, two) y = Add(q, r)",
        "h = Cast<to = 10>(x) y = Cast<to = 1>(h)",
        'y = Gelu<approximate = "tanh">(x)',
        "y = Mean(x, half, x)",
        "y = ReduceSum<keepdims = 0>(x, pair)",
        "y = ReduceMean(x)",
        "y = ReduceMax(x, one)",
        "i = Cast<to = 6>(x) y = ReduceMin(i, one)",
        "y = ReduceL2(x, two)",
        "y = GlobalAveragePool(x)",
        "y = Softmax<axis = 1>(x)",
        "y = LogSoftmax(x)",
        "y = LayerNormalization(x, w, w)",
        "y = RMSNormalization(x, w)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = GroupNormalization<num_groups = 2>(t, w, w)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = InstanceNormalization<epsilon = 0.1>(t, w, w)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = BatchNormalization(t, w, w, w, var)",
        "y = Pow(x, x)",
        "i = Cast<to = 7>(x) j = Abs(i) k = Add(i, two) y = Pow(k, j)",
        "i = Cast<to = 6>(x) y = BitwiseNot(i)",
        'i = Abs(x) j = Cast<to = 12>(i) y = BitShift<direction = "LEFT">(j, j)',
        'y = Pad<mode = "edge">(x, rim)',
        'y = Pad<mode = "wrap">(x, rim)',
        "m = ReduceMax<keepdims = 0>(x) y = Pad(x, pads, m)",
        "y = ReduceProd(x, two)",
        "y = ReduceLogSumExp(x, one)",
        "y = ArgMax<axis = 1>(x)",
        "r = Round(x) y = ArgMin<axis = 2, select_last_index = 1, keepdims = 0>(r)",
        "y = Hardmax<axis = 1>(x)",
        "y = CumSum<exclusive = 1, reverse = 1>(x, start)",
        "r = Round(x) v, y = TopK<largest = 0>(r, two)",
        "y, i = TopK<axis = 1>(x, one)",
        "y = LpNormalization<p = 1>(x)",
        "n, m, d = LayerNormalization(x, w) t = Mul(n, d) y = Add(t, m)",
        "y = MeanVarianceNormalization<axes = [2]>(x)",
        "u = Unsqueeze(x, one) y = LRN<size = 3, alpha = 0.5>(u)",
        'u = Unsqueeze(x, one) t = Transpose<perm = [0, 3, 1, 2]>(u) y = DepthToSpace<blocksize = 2, mode = "CRD">(t)',
        "f = Flatten(x) y = EyeLike<k = 1>(f)",
        "i = Cast<to = 7>(x) y = OneHot<axis = 1>(i, step, pair)",
        'i = Less(x, half) j = Cast<to = 7>(i) y = ScatterElements<axis = 2, reduction = "add">(x, j, x)',
        "t = Transpose(x) p = Unsqueeze(pair, one) g = Gather(t, pair) n = Neg(g) y = ScatterND(t, p, n)",
        "y = MatMul(x, w)",
        "y = MatMul(x, matrix)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t)",
        "t = Transpose<perm = [0, 2, 1]>(x) u = Unsqueeze(x, one) y = MatMul(t, u)",
        "f = Flatten<axis = 2>(x) y = Gemm<transA = 1, alpha = 0.5, beta = 2.0>(f, f, w)",
    ],
)
def test_operator(body):
    assert_kernels_agree(model(body, w=(4,), var=(4,), matrix=(4, 70)), (3, 5), (1, 1), (2, 70))


@pytest.mark.parametrize(
    "body",
    [
        "y = Neg(x)",
        "y = ReduceSum(x, one)",
        "y = MatMul(x, matrix)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, x)",
        "y = Pad(x, pads)",
    ],
)
def test_empty_tensors(body):
    assert_kernels_agree(model(body, matrix=(4, 3)), (0, 2), (2, 0))


@pytest.mark.parametrize("length", [1, 255, 5000])
def test_rows_of_any_length_are_normalised(length):
    for shape in (f"N, {length}", "N, M"):
        assert_kernels_agree(
            model("s = Softmax(x) m = ReduceMean(s, one) y = Sub(s, m)", f"float[{shape}] x"),
            (3, length),
        )


def test_a_large_mean_costs_a_long_row_no_precision():
    x = np.random.default_rng(0).normal(1000, 1, (2, 40_000)).astype(np.float32)
    program = graphopt.compile(
        model("y = LayerNormalization(x, half)", "float[N, M] x"), backend="triton"
    )
    wide = x.astype(np.float64)
    wanted = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True) / 2
    np.testing.assert_allclose(program.run({"x": x})["y"], wanted, atol=2e-4)


def test_long_rows_are_scanned_and_searched_across_tiles():
    body = "a = CumSum(x, last) v, i = TopK(x, two) y = ArgMax<axis = 1>(x)"
    assert_kernels_agree(model(body, "float[N, M] x", "a, v, i, y", last=np.int64(1)), (2, 20_000))


def test_a_concat_may_have_any_number_of_operands():
    steps = " ".join(f"t{n + 1} = Add(t{n}, half)" for n in range(70))
    joined = ", ".join(f"t{n}" for n in range(71))
    assert_kernels_agree(model(f"t0 = Neg(x) {steps} y = Concat<axis = 1>({joined})"), (2, 3))


def test_a_reduction_keeps_nan():
    program = graphopt.compile(model("y = ReduceMax(x, one)", "float[N, M] x"), backend="triton")
    assert_same(
        program.run({"x": np.float32([[1, np.nan, 2], [1, 3, 2]])})["y"],
        np.float32([[np.nan], [3]]),
    )


def test_float16_group_norm_takes_its_statistics_in_float32():
    half = {"s": np.float16([1, 2, -1, 0.5]), "c": np.float16([0, 1, 2, -1])}
    program = graphopt.compile(
        model("y = GroupNormalization<num_groups = 2>(x, s, c)", "float16[1, 4, 1] x", **half),
        backend="triton",
        fallback=False,
    )
    result = program.run({"x": np.float16([[[900], [-700], [-400], [500]]])})["y"]
    assert_same(result, np.float16([[[1], [-1], [3], [-0.5]]]))


def test_float16_products_accumulate_in_float32():
    assert_kernels_agree(model("y = MatMul(x, v)", "float16[N, 300] x, float16[300, 20] v"), (9,))


def test_the_operator_table_is_up_to_date():
    script = runpy.run_path(ROOT / "docs" / "make_operators.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run docs/make_operators.py"
