from types import SimpleNamespace

import pytest

from graphopt.cli.main import main


@pytest.fixture
def graphopt_cli(capsys):
    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return SimpleNamespace(status=status, out=captured.out, err=captured.err)

    return call
