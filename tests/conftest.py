import json
import os
from types import SimpleNamespace

# The interpreter multiplies many small tiles, which threads only slow down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support", "tests.pretended", "tests.passes.cases")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_settings_of_the_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHOPT_TABLE", str(tmp_path / "base.csv"))
    for name in ("GPU_ARCHS", "CU_NUM"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def pretended(monkeypatch):
    from tests.pretended import PretendedGpu

    return PretendedGpu(monkeypatch)


@pytest.fixture
def command(graphopt_cli):
    """Runs the command line with --json, and gives its object and what it wrote besides."""

    def run(*arguments, status=0):
        result = graphopt_cli(*arguments, "--json")
        assert result.status == status, result.err
        return json.loads(result.out) | {"stderr": result.err}

    return run


@pytest.fixture
def graphopt_cli(capsys):
    from graphopt.cli.main import main

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return SimpleNamespace(status=status, out=captured.out, err=captured.err)

    return call
