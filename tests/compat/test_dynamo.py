"""torch.compile(backend="graphopt") and ExportedProgram, against eager torch."""

import pytest
import torch
from torch.testing import assert_close

import graphopt
from graphopt import api

pytestmark = pytest.mark.filterwarnings("error:graphopt leaves")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def programs(monkeypatch):
    made, own = [], api.compile
    monkeypatch.setattr(api, "compile", lambda *x, **y: made.append(own(*x, **y)) or made[-1])
    return made


def network():
    return torch.nn.Sequential(
        torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh()
    ).eval()


def test_one_program_serves_every_size_every_module_and_new_weights(compiled, programs, launched):
    modules = network(), network()
    runs = [
        torch.compile(x, backend="graphopt", dynamic=True, options={"backend": "triton"})
        for x in modules
    ]
    for batch in 3, 5, 9:
        x = torch.randn(batch, 8)
        assert_close([run(x) for run in runs], [module(x) for module in modules])
        modules[0].load_state_dict(network().state_dict())
    assert len(programs) == 1 and launched


def test_numbers_and_strides_pass_a_graph_break(programs):
    def function(x, count):
        y, half = x.t().sin(), x.shape[0] // 2
        torch._dynamo.graph_break()
        return y.t().view(-1)[:half] * count

    run = torch.compile(function, backend="graphopt", dynamic=True)
    for rows, count in (6, 2), (10, 7):
        x = torch.randn(rows, 3)
        assert_close(run(x, count), function(x, count))
    assert len(programs) == 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.mul_(2).sin(), "in place"),
        (lambda x: (x.sin(), x[1:]), "view"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: torch.special.zeta(x.abs() + 2, x.abs()), "cannot export"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly(function, reason):
    ours, theirs = torch.ones(4), torch.ones(4)
    want = function(theirs)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=reason):
        assert_close((torch.compile(function, backend="graphopt")(ours), ours), (want, theirs))


def test_training_runs_eagerly():
    module = network().train()
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients"):
        torch.compile(module, backend="graphopt")(torch.randn(3, 8)).sum().backward()
    assert module[0].weight.grad.any() or module[1].bias.grad.any()


def test_an_exported_program_compiles_with_its_dynamic_sizes():
    module, shapes = network(), ({0: torch.export.Dim("batch")},)
    program = graphopt.compile(
        torch.export.export(module, (torch.randn(2, 8),), dynamic_shapes=shapes)
    )
    assert_close(list(program.run({"input": (x := torch.randn(5, 8))}).values()), [module(x)])
