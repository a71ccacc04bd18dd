import onnx
import pytest

from tests.support import operators, parse


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(float[N, 40] a, float[M, 40] b) => (y, z) { i = Identity(a) t = Neg(w) y = MatMul(i, t) z = Abs(b) }"
    onnx.save(parse(text, w=(40, 40)), "two.onnx")
    onnx.save(parse("(float[N, 4] x) => (y) { y = Abs(x) }"), "one.onnx")


def batches():
    return [x.type.tensor_type.shape.dim[0].dim_value for x in onnx.load("out.onnx").graph.input]


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("two.onnx out.onnx 3", [0, 0]),
        ("two.onnx out.onnx --overwrite-input-shape a:2,40 b:3,40", [2, 3]),
        ("--input-shapes a:2,40 b:3,40 two.onnx out.onnx", [2, 3]),
        ("--input-shape a=2,40 two.onnx --input-shape b:3,40 -o out.onnx", [2, 3]),
        ("two.onnx out.onnx --test-input-shape a:2,40 b:3,40 --model-check", [0, 0]),
        ("one.onnx out.onnx --overwrite-input-shape 5,4", [5]),
        ("one.onnx out.onnx --input-shape -1,4", [0]),
        ("two.onnx out.onnx --inputs i b --outputs y z", [0, 0]),
        ("--outputs y two.onnx out.onnx", [0]),
    ],
)
def test_shapes_and_names_in_every_spelling(command, line, wanted):
    assert command(*line.split())["checked"]
    assert batches() == wanted


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("--skip-optimization", "Identity MatMul Abs"),
        ("--skip-optimization eliminate_identity fuse_bn_into_conv", "Identity MatMul Abs"),
        ("--skip-optimizations constant_folding", "Neg MatMul Abs"),
        ("--unused-output y --no-large-tensor", "Abs"),
        ("--dtype fp16", "MatMul Abs"),
    ],
)
def test_flags_that_choose_the_nodes(command, flags, left):
    command("two.onnx", "out.onnx", *flags.split())
    assert operators(onnx.load("out.onnx")) == left


def test_external_data(command, tmp_path):
    command("two.onnx", "out.onnx", "--save-as-external-data")
    assert (tmp_path / "out.onnx.data").stat().st_size == 40 * 40 * 4


def test_inspect_as_a_flag(command):
    assert command("two.onnx", "--inspect")["models"][0]["nodes"] == 4


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("two.onnx out.onnx --custom-lib a.so", "--custom-lib: this cannot be honoured"),
        ("two.onnx out.onnx --emit-tflite", "no option '--emit-tflite'"),
        ("two.onnx out.onnx --overwrite-input-shape 1,40", "needs its input's name"),
        ("two.onnx out.onnx --overwrite-input-shape", "expected one argument"),
        ("two.onnx out.onnx --model-check --no-check", "contradicts"),
        ("two.onnx out.onnx -o other.onnx", "given twice"),
        ("two.onnx", "name the output"),
        ("two.onnx out.onnx --fastmath", "did you mean '--fast-math'"),
        ("two.onnx out.onnx --target onxruntime", "did you mean 'onnxruntime'"),
        ("inspct out.onnx", "did you mean 'inspect'"),
    ],
)
def test_refusals(command, tmp_path, line, complaint):
    assert complaint in command(*line.split(), status=2)["error"]
    assert not (tmp_path / "out.onnx").exists()
