"""Times what the host does for a decoded token, beside transformers' eager forward pass.

    python benchmarks/host.py

The models are Llamas with SmolLM2's heads at a tiny width, so that the peer's time is Python's too.
graphopt's launches are stubbed out, and so is a graph's replay, which on a GPU is one call.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

import graphopt
from graphopt import ops
from graphopt.runtime.launchers.choice import using_launcher
from graphopt.runtime.launchers.interpreter import Interpreter

LAYERS, LENGTHS, STEPS = (3, 30), (16, 1500), 200


class Stub(Interpreter):
    def launch(self, *_: object) -> None:
        """Nothing runs."""

    def capture(self, _: object) -> Callable[[], None]:
        return lambda: None


class WithCache(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, pasts):
        cache = transformers.DynamicCache()
        for layer in range(len(pasts) // 2):
            cache.update(pasts[2 * layer], pasts[2 * layer + 1], layer)
        logits = self.model(ids, mask, positions, cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def llama(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 72, "intermediate_size": 64, "vocab_size": 128}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).eval()


def export(model: torch.nn.Module, path: Path) -> None:
    caches = [f"{n}.{x}" for n in range(model.config.num_hidden_layers) for x in ("key", "value")]
    ids, new = torch.ones(2, 3, dtype=torch.int64), {0: "batch", 1: "new"}
    example = ids, ids.repeat(1, 3), ids.cumsum(1), [torch.ones(2, 3, 6, 8) for _ in caches]
    torch.onnx.export(
        WithCache(model).eval(),
        example,
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{x}" for x in caches)],
        output_names=["logits", *(f"present.{x}" for x in caches)],
        dynamic_shapes=(new, {0: "batch", 1: "all"}, new, [{0: "batch", 2: "old"}] * len(caches)),
        verbose=False,
    )


def microseconds(work: Callable[[], object], count: int = STEPS) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


@torch.no_grad()
def eager(model: torch.nn.Module, length: int) -> float:
    cache = model(torch.ones(1, length, dtype=torch.int64)).past_key_values
    return microseconds(
        partial(model, torch.ones(1, 1, dtype=torch.int64), past_key_values=cache), 30
    )


def decoding() -> None:
    print("| Layers | Tokens before | graphopt, µs | transformers, µs |\n|--:|--:|--:|--:|")
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            export(model := llama(layers), path := Path(folder, "model.onnx"))
            program = graphopt.compile(path, backend="triton", fallback=False, check=False)
        for length in LENGTHS:
            tokens = program.generate([1] * length, STEPS, stream=True)
            ours = microseconds(tokens.__next__)
            print(
                f"| {layers} | {length:,} | {ours:.0f} | {eager(model, length):,.0f} |", flush=True
            )


def operators() -> None:
    """These calls cannot be replayed, since the caller's tensors move."""
    x, weights = torch.ones(1, 5, 64), torch.ones(64, 4)
    tables = [torch.ones(100, 16) for _ in range(64)]
    indices, offsets = [torch.zeros(8, dtype=torch.int64)] * 64, [torch.arange(0, 8, 2)] * 64
    calls = {
        "causal_conv1d": partial(ops.causal_conv1d, x, weights),
        "embedding_bag, 64 tables": partial(ops.embedding_bag, indices, tables, offsets),
    }
    print("\n| Call of graphopt.ops | µs |\n|---|--:|")
    for name, call in calls.items():
        print(f"| {name} | {microseconds(call):,.0f} |")


if __name__ == "__main__":
    with using_launcher(Stub):
        decoding()
        operators()
