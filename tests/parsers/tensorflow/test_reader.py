import random
import shutil
import zipfile

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import graphopt
from graphopt.cli.main import main
from graphopt.ir.io.serialize import to_proto
from graphopt.parsers.tensorflow.schema import message
from tests.support import ROOT, assert_same, operators, run

FIXTURES = ROOT / "tests/fixtures/tensorflow"
TABLE = np.arange(600, dtype=np.float32).reshape(200, 3)
FLOAT = 'attr { key: "dtype" value { type: DT_FLOAT } }'


def node(name, op, *inputs, more=""):
    reads = " ".join(f'input: "{text}"' for text in inputs)
    return f'node {{ name: "{name}" op: "{op}" {reads} {more} }}\n'


def placeholder(name, *sizes):
    dims = " ".join(f"dim {{ size: {size} }}" for size in sizes) or "unknown_rank: true"
    return node(
        name, "Placeholder", more=f'{FLOAT} attr {{ key: "shape" value {{ shape {{ {dims} }} }} }}'
    )


def const(name, tensor):
    return node(
        name,
        "Const",
        more=f'attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT {tensor} }} }} }}',
    )


X = placeholder("x", -1, 3)
GRAPH = (
    node("y", "Mul", "r:0", "w", "^check")
    + node("check", "Assert", "x")
    + node("r", "Relu", "x", more='attr { key: "T" value { type: DT_FLOAT } }')
    + const("w", "tensor_shape { dim { size: 3 } } float_val: 2 float_val: 5")
    + const("stray", "")
    + X
)


@pytest.fixture
def written(tmp_path):
    def write(text, name="model.bin", binary=False):
        content = (
            text_format.Parse(text, message("Graph")).SerializeToString()
            if binary
            else text.encode()
        )
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def ports(model):
    return [[port.name for port in side] for side in (model.graph.inputs, model.graph.outputs)]


@pytest.mark.parametrize("binary", [False, True])
def test_a_graph_is_told_by_its_content_and_may_be_in_any_order(written, binary):
    model = graphopt.optimize(written(GRAPH, "model.onnx", binary))
    assert ports(model) == [["x:0"], ["y:0"]]
    assert str(model.graph.inputs[0].shape) == "[x_dim0,3]"
    onnx.checker.check_model(to_proto(model), full_check=True)
    assert graphopt.compile(model).run({"x": [[1.0, -1, 2]]})["y:0"].tolist() == [[2, 0, 10]]


@pytest.mark.parametrize("suffix", ["", ":0"])
def test_a_graph_is_cut_before_it_is_converted(written, suffix):
    path = written(
        GRAPH.replace('"Placeholder"', '"DecodeJpeg"').replace(
            'op: "Relu" input: "x"', 'op: "Relu" input: "f"'
        )
        + node("f", "Abs", "x")
    )
    model = graphopt.optimize(
        path, inputs=[f"f{suffix}"], outputs=[f"r{suffix}"], input_shapes={"f": [2]}
    )
    assert (ports(model), operators(to_proto(model))) == ([["f:0"], ["r:0"]], "Relu")
    assert graphopt.load(written(GRAPH), inputs=["r"]).graph.inputs[0].shape == ["x_dim0", 3]


TYPES = "value { list { type: [DT_INT64, DT_FLOAT] } }"
SHAPES = "value { list { shape {} shape { dim { size: 3 } } } }"


@pytest.mark.parametrize(
    ("op", "types", "own", "sources", "rank"),
    [
        ("IteratorGetNext", "output_types", "output_shapes", "_unused", 1),
        ("QueueDequeueV2", "component_types", "_unused", "shapes", 1),
        ("QueueDequeueUpToV2", "component_types", "_unused", "shapes", 2),
    ],
)
def test_what_a_pipeline_gives_can_be_an_input(written, op, types, own, sources, rank):
    text = node("source", "Source", more=f'attr {{ key: "{sources}" {SHAPES} }}')
    settings = f'attr {{ key: "{types}" {TYPES} }} attr {{ key: "{own}" {SHAPES} }}'
    text += node("next", op, "source", more=settings) + node("y", "Neg", "next:1")
    (port,) = graphopt.load(written(text), inputs=["next:1"]).graph.inputs
    assert (port.dtype.name, len(port.shape), port.shape[-1]) == ("FLOAT", rank, 3)


def test_a_given_shape_supplies_a_rank_that_a_converter_needs(written):
    path = written(
        placeholder("x")
        + node("y", "BatchMatMulV2", "x", "x", more='attr { key: "adj_y" value { b: true } }')
    )
    with pytest.raises(
        graphopt.UnsupportedError, match=r"BatchMatMulV2 at 'y' \(an operand's rank"
    ):
        graphopt.load(path)
    assert graphopt.optimize(path, input_shapes={"x": ["n", 2, 3]}).graph.outputs[0].shape == [
        "n",
        2,
        2,
    ]


def test_a_long_chain_needs_no_recursion(written):
    chain = "".join(node(f"n{n + 1}", "Neg", f"n{n}") for n in reversed(range(3000)))
    assert len(graphopt.load(written(chain + placeholder("n0", 2))).graph) == 3000


def test_saved_models_bring_their_variables_and_signatures():
    rows = {"rows": np.int32([199, 2])}
    second = to_proto(graphopt.optimize(FIXTURES / "saved_2"))
    assert_same(run(second, rows), [TABLE[[199, 2]], TABLE.sum()])
    assert [port.name for port in second.graph.output] == ["picked", "total"]
    others = graphopt.load(FIXTURES / "saved_2" / "saved_model.pb", signature="others")
    assert_same(run(to_proto(others), rows), [np.float32([599]), np.int32([200, 3])])
    first = graphopt.compile(FIXTURES / "saved_1").run({"features": np.float32([[1, 1]])})
    assert first["scores"].tolist() == [[3, 5, 7]]


def test_every_command_takes_a_saved_model(tmp_path):
    np.savez(tmp_path / "in.npz", rows=np.int32([1, 0]))
    model, feed = (
        [str(FIXTURES / "saved_2"), "--signature", "others"],
        ["--feed", str(tmp_path / "in.npz")],
    )
    assert main([*model, *feed, "-o", str(tmp_path / "out.onnx")]) == 0
    assert main(["check", *model, *feed, "--backend", "triton"]) == 0
    assert main(["bench", *model, *feed, "--seconds", "0"]) == 0
    assert main(["compile", *model, "--arch", "gfx942", "-o", str(tmp_path / "m.gopt")]) == 0
    for source in (model, [str(tmp_path / "m.gopt")]):
        assert main(["run", *source, *feed, "-o", str(tmp_path / "out.npz")]) == 0
        assert np.load(tmp_path / "out.npz")["pairs"].tolist() == [3]


def test_all_that_is_unsupported_is_in_one_message(written):
    text = (
        X
        + node("a", "Qr", "x")
        + node("b", "Svd", "a")
        + node("c", "Qr", "x")
        + node("d", "Relu", "x", more='attr { key: "leak" value { f: 1 } }')
    )
    text += node("y", "AddN", "b", "c", "d") + node("unneeded", "Cholesky", "x")
    with pytest.raises(graphopt.UnsupportedError) as caught:
        graphopt.load(written(text), outputs=["y"])
    assert str(caught.value).endswith(
        "converted: Qr at 'a', 'c'; Relu at 'd' (it has the attribute 'leak'); Svd at 'b'"
    )


SELF_CALL = """library { function { signature { name: "f" input_arg { name: "a" } output_arg { name: "r" } }
    node_def { name: "again" op: "f" input: "a" } ret { key: "r" value: "again:r:0" } } }"""


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (X + node("y", "Neg", "ghost"), "Neg node 'y' reads 'ghost', which no node makes"),
        (
            X + node("a", "Add", "x", "b") + node("b", "Neg", "a") + node("y", "Neg", "b"),
            "cycle through",
        ),
        (X + X, "two nodes are named 'x'"),
        (X + node("n", "Neg", "x") + node("y", "Neg", "n:3"), "its output 3 is read"),
        (X + node("y", "Cast", "x"), "Cast node 'y': its inputs or attributes are wrong"),
        (X + node("y", "Add", "x"), "Add node 'y.*cannot take 1 inputs"),
        (X + placeholder("v", 4) + node("y", "Add", "x", "v"), "Add node 'y': sizes 3 and 4"),
        (X + node("y", "f", "x") + SELF_CALL, "nested more than"),
        (
            const("w", 'tensor_shape { dim { size: 3 } } tensor_content: "ab"'),
            "Const node 'w': 2 bytes",
        ),
        (
            const("w", "tensor_shape { dim { size: 99999999999 } } float_val: 1 float_val: 2"),
            "more than 2 GiB",
        ),
        (node("v", "VariableV2") + node("y", "Neg", "v"), "not frozen"),
        (node("nothing", "NoOp"), "no outputs"),
        ("node { name: ", "not a readable TensorFlow model"),
        ("node {" + "x {" * 10_000, "nested more than"),
        ('model_checkpoint_path: "model.ckpt"', "checkpoint.*export a SavedModel"),
        ("\x1c\0\0\0TFL3\0\0", "TFLite file; give the SavedModel"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_graph_is_explained(written, text, complaint):
    with pytest.raises(graphopt.GraphoptError, match=rf"model\.bin: .*{complaint}"):
        graphopt.load(written(text))


def test_other_files_are_told_what_to_export(tmp_path):
    (tmp_path / "old.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    with zipfile.ZipFile(tmp_path / "new.keras", "w") as archive:
        for name in ("config.json", "metadata.json"):
            archive.writestr(name, "{}")
    variables = FIXTURES / "saved_2" / "variables"
    complaints = {
        tmp_path / "old.h5": r"Keras file.*model\.export",
        tmp_path / "new.keras": r"Keras file.*model\.export",
        FIXTURES / "training.pb": "training graph, with ApplyGradientDescent.*--outputs",
        **dict.fromkeys([variables, variables / "variables", *variables.iterdir()], "checkpoint"),
    }
    for path, complaint in complaints.items():
        with pytest.raises(graphopt.GraphoptError, match=complaint):
            graphopt.load(path)


@pytest.mark.parametrize(
    ("signature", "complaint"),
    [
        ("count", "AssignAddVariableOp.*changes a variable"),
        ("serve", "may be 'count', 'others', 'serving_default'"),
    ],
)
def test_a_signature_that_cannot_serve_is_explained(signature, complaint):
    with pytest.raises(graphopt.GraphoptError, match=complaint):
        graphopt.load(FIXTURES / "saved_2", signature=signature)


@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
@pytest.mark.parametrize("damage", ["missing", "cut", "zeroed"])
def test_damaged_variables_are_an_error(tmp_path, name, damage):
    file = shutil.copytree(FIXTURES / "saved_2", tmp_path / "model") / "variables" / name
    whole = file.read_bytes()
    file.write_bytes(whole[:100] if damage == "cut" else whole[:20] + bytes(20) + whole[40:])
    if damage == "missing":
        file.unlink()
    with pytest.raises(graphopt.GraphoptError, match=name):
        graphopt.load(tmp_path / "model")


def test_the_output_never_replaces_a_tensorflow_input(written, tmp_path):
    folder = shutil.copytree(FIXTURES / "saved_2", tmp_path / "model")
    for model, output in (
        (written(GRAPH),) * 2,
        (folder, folder / "saved_model.pb"),
        (folder, folder / "variables/variables.index"),
    ):
        before = output.read_bytes()
        assert main([str(model), "-o", str(output)]) == 2
        assert output.read_bytes() == before


@pytest.mark.parametrize("name", ["cnn", "arrays-v1", "gru", "strided-slice", "branches-3-lowered"])
def test_corrupted_bytes_give_a_model_or_a_clear_error(name, tmp_path):
    with zipfile.ZipFile(FIXTURES / "graphs.zip") as archive:
        whole, rng, refused = archive.read(f"{name}.pb"), random.Random(0), 0
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(128)
        (tmp_path / "model.pb").write_bytes(damaged)
        try:
            graphopt.optimize(tmp_path / "model.pb", check=False)
        except graphopt.GraphoptError:
            refused += 1
    assert refused
