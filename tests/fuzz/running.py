"""Runs a check on many seeds, in a child process. It uses only graphopt's public interface."""

import contextlib
import logging
import multiprocessing
import re
import traceback
import warnings
from collections import Counter

import onnxruntime

import graphopt

RIGHTLY_REFUSED = "GroupNormalization node .* needs|must be 0 or 1|addends differ|Concat node .* 0 .*must be equal"
"""ONNX Runtime runs these all the same."""
SECONDS_FOR_A_SEED = 120
IN_THE_ORIGINAL = multiprocessing.RawValue("b")


@contextlib.contextmanager
def not_ours():
    """ONNX Runtime crashes on some of the originals."""
    IN_THE_ORIGINAL.value = True
    try:
        yield
    finally:
        IN_THE_ORIGINAL.value = False


def attempt(check, seed, counts):
    try:
        check(seed, counts)
    except graphopt.GraphoptError as error:
        if not re.search(RIGHTLY_REFUSED, str(error)):
            raise
        counts["invalid graphs that are refused"] += 1


def work(check, seeds, pipe):
    for seed in seeds:
        counts, fault = Counter(graphs=1), ""
        try:
            attempt(check, seed, counts)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            fault = f"{type(error).__name__} {place} {' '.join(str(error).split())[:200]}"
        pipe.send((counts, fault))


def main(check, first, count, rules=()):
    """A crash or a hang, which is usually ONNX Runtime's, costs one seed."""
    onnxruntime.set_default_logger_severity(4)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    total, seed = Counter(), first
    while seed < first + count:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=work, args=(check, range(seed, first + count), theirs)
        )
        child.start()
        theirs.close()
        with contextlib.suppress(EOFError):
            while ours.poll(SECONDS_FOR_A_SEED):
                counts, fault = ours.recv()
                total += counts + Counter(faults=bool(fault))
                if fault:
                    print(seed, fault, flush=True)
                seed += 1
        child.kill()
        if seed < first + count:
            if not IN_THE_ORIGINAL.value:
                print(seed, "crashed or hung", flush=True)
            total["originals that crash ONNX Runtime" if IN_THE_ORIGINAL.value else "crashes"] += 1
            seed += 1
    print({name: n for name, n in total.items() if name not in rules})
    if idle := sorted(set(rules) - total.keys()):
        print("never fired:", idle)
    return total["faults"] + total["crashes"]
