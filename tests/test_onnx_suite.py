"""ONNX's own backend suite, run against `graphopt.backend`. The models that it downloads are left out.

A case may be refused, or fail with an error of ours. It may not give a wrong result.
"""

import re
import unittest
import warnings
from collections import Counter
from functools import cache, partial
from types import SimpleNamespace

import onnx.backend.test
import pytest

import graphopt
from graphopt import backend

SHARES = 8
ONNX_RUNTIMES_OWN = (
    # It is less exact near zero than the suite asks.
    "dft|stft|geglu_tanh|attention_4d_causal_fp16|logsoftmax_small_log|sce_small_loss",
    # It strays from the specification.
    "qk_matmul_bias_.d_mask_causal|averagepool_.d_dilations|mvn_zero_variance",
    # Its random numbers are not NumPy's, and the suite cannot compare an empty sequence.
    "training_dropout|loop16_seq_none",
)


@cache
def cases(**options):
    prepare = partial(backend.prepare, **options)
    ours = SimpleNamespace(prepare=prepare, supports_device=lambda device: device == "CPU")
    with warnings.catch_warnings(action="ignore"):
        suites = onnx.backend.test.BackendTest(ours, __name__).test_cases
    return [
        (name, getattr(suite(name), name))
        for title, suite in suites.items()
        for name in dir(suite)
        if "Real" not in title
        and name.endswith("_cpu")
        and not re.search("|".join(ONNX_RUNTIMES_OWN), name)
    ]


def verdicts(chosen):
    counts = Counter()
    for name, run in chosen:
        print(name)
        try:
            run()
            counts["right"] += 1
        except (graphopt.GraphoptError, unittest.SkipTest):
            counts["refused"] += 1
    return counts


@pytest.mark.parametrize("share", range(SHARES))
def test_on_onnx_runtime(share):
    counts = verdicts(cases()[share::SHARES])
    assert counts["right"] > 0.75 * counts.total()


def test_a_sample_on_kernels(compiled):
    counts = verdicts(cases(backend="triton", fallback=False)[::50])
    assert counts["right"] > 0.6 * counts.total()
