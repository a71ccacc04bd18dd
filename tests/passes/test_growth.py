"""The work grows as the graph does. It is counted in calls, which no busy machine changes."""

import cProfile
import pstats
import runpy

import pytest

from tests.support import ROOT

BENCHMARK = runpy.run_path(ROOT / "benchmarks" / "growth.py")


def calls(name, size):
    with cProfile.Profile() as profile:
        BENCHMARK["seconds"](name, size)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", BENCHMARK["GRAPHS"])
def test_four_times_the_graph_takes_about_four_times_the_calls(name):
    _, small, large = (calls(name, size) for size in (32, 128, 512))
    assert large < small * (12 if name in BENCHMARK["PLANNED"] else 4.6)
