from collections import Counter

import pytest

from tests.fuzz import campaign

QUICK = {"optimizer": 600, "conversion": 200, "kernels": 150}


@pytest.mark.parametrize(
    ("part", "first"), [(part, n) for part, count in QUICK.items() for n in range(0, count, 25)]
)
def test_random_graphs_keep_their_results(part, first):
    counts = Counter()
    for seed in range(first, first + 25):
        print("seed", seed)
        getattr(campaign, f"check_{part}")(seed, counts)
    assert counts["inputs"] > 25
