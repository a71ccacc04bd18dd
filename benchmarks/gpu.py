"""Times graphopt beside eager torch and torch.compile: python benchmarks/gpu.py FOLDER [NAME ...]

Works on any GPU that torch sees. Inputs are on the device, and each run is waited for.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from networks import NETWORKS, fetch

import graphopt
from graphopt.timing import median_seconds

Feed = dict[str, torch.Tensor]
CONTENDERS = ("eager", "torch.compile", "reduce-overhead", "graphopt")


def runner(contender: str, name: str, path: Path, device: str) -> Callable[[Feed], torch.Tensor]:
    if contender == "graphopt":
        program = graphopt.compile(path, backend="triton", fallback=False)
        return lambda feed: next(iter(program.run(feed).values()))
    module = NETWORKS[name].module().to(device)
    if hasattr(module.inner, "set_attn_implementation"):
        module.inner.set_attn_implementation("sdpa")
    if contender != "eager":
        torch.compiler.reset()
        module = torch.compile(module, mode=None if contender == "torch.compile" else contender)
    return lambda feed: module(*feed.values())


@torch.no_grad()
def row(name: str, path: Path, device: str) -> list[str]:
    with np.load(path.with_suffix(".0.npz")) as arrays:
        feed = {key: torch.from_numpy(arrays[key]).to(device) for key in arrays}
    cells, results = [name], {}
    for contender in CONTENDERS:
        run = runner(contender, name, path, device)
        results[contender] = run(feed).clone()
        seconds = median_seconds(lambda x, run=run: (run(x), torch.cuda.synchronize()), feed, 2)
        cells.append(f"{seconds * 1e3:.3f}")
    return [*cells, f"{(results['graphopt'] - results['eager']).abs().max():.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the networks are kept")
    parser.add_argument("names", nargs="*", help="default: all that exist for torch")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    torch.backends.cudnn.allow_tf32 = False  # graphopt's float32 products are exact.
    print(f"Milliseconds on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| Network | {' | '.join(CONTENDERS)} | Largest difference |\n|---{'|--:' * 5}|")
    for name in arguments.names or [name for name, network in NETWORKS.items() if network.build]:
        print(f"| {' | '.join(row(name, fetch(arguments.folder, name), 'cuda'))} |", flush=True)


if __name__ == "__main__":
    main()
