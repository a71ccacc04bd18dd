"""Times decoding on the CPU beside onnxruntime-genai, on a folder from its builder.

python benchmarks/generation.py FOLDER
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import onnxruntime_genai as genai

import graphopt

PROMPT, TOKENS, ROUNDS = list(range(100, 132)), 128, 5


def by_genai(model: genai.Model) -> Iterator[int]:
    settings = genai.GeneratorParams(model)
    length = len(PROMPT) + TOKENS
    settings.set_search_options(do_sample=False, min_length=length, max_length=length + 1)
    generator = genai.Generator(model, settings)
    generator.append_tokens(PROMPT)
    for _ in range(TOKENS):
        generator.generate_next_token()
        yield generator.get_next_tokens()[0]


def timed(tokens: Iterator[int]) -> tuple[float, float]:
    """Returns the seconds to the first token, and the tokens a second after it."""
    start, times = time.perf_counter(), [time.perf_counter() for _ in tokens]
    return times[0] - start, (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    program, model = graphopt.compile(folder, backend="onnxruntime"), genai.Model(str(folder))
    contenders = {
        "graphopt": lambda: program.generate(PROMPT, TOKENS, stream=True),
        "onnxruntime-genai": lambda: by_genai(model),
    }
    found = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, generate in contenders.items():
            time.sleep(1)  # The other's threads spin for a while.
            found[name].append(timed(generate()))
    print("| | Seconds to the first token | Tokens a second |\n|---|--:|--:|")
    for name, rounds in found.items():
        first, rate = map(statistics.median, zip(*rounds))
        print(f"| {name} | {first:.2f} | {rate:.1f} |")


if __name__ == "__main__":
    main()
