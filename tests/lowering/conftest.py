import pytest


@pytest.fixture(autouse=True)
def on_compiled_code(compiled):
    """Every test here runs what the compiler makes."""
