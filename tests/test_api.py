"""The public names, and the other forms in which a model may come."""

import importlib
import inspect

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes import common

import graphopt
from graphopt.cli.arguments import _parser_for
from graphopt.cli.grammar import COMMANDS
from tests.support import MODELS, ROOT, assert_equivalent, assert_same, operators

SURFACE = ROOT / "tests" / "fixtures" / "surface.txt"
MODULES = ["", ".backend", ".compat", ".ops", ".rewrite", ".testing"]


def surface():
    """A line for each name, parameter and flag. A parameter's line has its place and default."""

    def parameters(name, function):
        for place, x in enumerate(inspect.signature(function).parameters.values()):
            where = f" at {place}" if x.kind is x.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({x.replace(annotation=x.empty)}){where}"

    for module in (importlib.import_module(f"graphopt{name}") for name in MODULES):
        for short in module.__all__:
            yield (name := f"{module.__name__}.{short}")
            if inspect.isroutine(found := getattr(module, short)):
                yield from parameters(name, found)
    for short in ("generate", "reset", "run"):
        yield from parameters(f"graphopt.Program.{short}", getattr(graphopt.Program, short))
    for name in COMMANDS:
        yield from (f"graphopt {name} {flag}" for flag in _parser_for(name)._option_string_actions)


def test_the_public_surface_only_grows_and_only_on_purpose():
    promised, found = set(SURFACE.read_text("utf-8").splitlines()), set(surface())
    assert not promised - found, "programs that use these would break"
    assert not found - promised, f"if these are to stay for good, add them to {SURFACE.name}"


def test_the_pipeline_is_an_onnx_ir_pass():
    model = ir.load(MODELS / "encoder.onnx")
    passes = ir.passes.Sequential(
        common.TopologicalSortPass(), graphopt.OptimizePass(opset=24), common.CheckerPass()
    )
    result = passes(model)
    assert result.modified
    assert "Attention" in operators(ir.to_proto(result.model))
    assert_equivalent(
        ir.to_proto(model), ir.to_proto(result.model), [dict(np.load(MODELS / "encoder.npz"))]
    )
    assert not graphopt.OptimizePass()(result.model).modified


def test_what_torch_exports_goes_in_and_comes_out(tmp_path):
    pytest.importorskip("onnxscript")
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Conv1d(8, 64, 3), torch.nn.BatchNorm1d(64), torch.nn.GELU()
    module, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 8, 9)
    exported = torch.onnx.export(
        module, (x,), dynamic_shapes=({0: "batch"},), optimize=False, verbose=False
    )
    count, wanted = len(exported.model.graph), module(x).detach().numpy()
    small = graphopt.optimize(exported)
    assert ([node.op_type for node in small.model.graph], len(exported.model.graph)) == (
        ["Conv", "Gelu"],
        count,
    )
    assert_same(small(x)[0].numpy(), wanted)
    small.save(tmp_path / "a.onnx", external_data=True)
    graphopt.save(small, tmp_path / "b.onnx")
    assert graphopt.check(tmp_path / "a.onnx", tmp_path / "b.onnx").ok
    assert_same(list(graphopt.compile(exported).run({"input": x.numpy()}).values()), [wanted])
