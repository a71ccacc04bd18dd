"""Fills Triton's cache on disk from several processes, inside someone else's program.

`multiprocessing` would import that program's main module in each, so these are plain children.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from graphopt.rocm.compile_pool import usable_cores
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.toolchain import Kernel, compile_kernel

_ALONE_SECONDS = 2.0
"""A child takes about this long to start, and a cache that is warm answers sooner."""
_KERNELS_FOR_A_CHILD, _MOST_CHILDREN = 6, 32


def warm_cache(kernels: Sequence[Kernel], gpu: Gpu) -> None:
    """A child that fails does no harm, since what the cache lacks is compiled when it is needed."""
    waiting, deadline = list(kernels), time.monotonic() + _ALONE_SECONDS
    while waiting and time.monotonic() < deadline:
        compile_kernel(waiting.pop(), gpu)
    count = min(len(waiting) // _KERNELS_FOR_A_CHILD, usable_cores(), _MOST_CHILDREN)
    if count < 2:
        return

    def child(number: int) -> None:
        share = pickle.dumps((waiting[number::count], gpu))
        subprocess.run([sys.executable, "-P", "-m", __name__], input=share, capture_output=True)

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(child, range(count)))


if __name__ == "__main__":
    own, target = pickle.load(sys.stdin.buffer)
    for kernel in own:
        compile_kernel(kernel, target)
