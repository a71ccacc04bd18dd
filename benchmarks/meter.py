"""Measures a whole process. Needs Linux or macOS."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

# A child's peak memory starts at its parent's, so a small process in between does the measuring.
_METER = """import os, subprocess, sys, time
start = time.monotonic()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(status, time.monotonic() - start, peak / 1e6)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost_of(command: Sequence[object]) -> Cost | None:
    """None if it fails."""
    figures = subprocess.check_output([sys.executable, "-c", _METER, *map(str, command)], text=True)
    status, seconds, megabytes = map(float, figures.split())
    return None if status else Cost(seconds, megabytes)
