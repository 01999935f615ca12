"""What the stock runtime runs gives the same result with the plug-in."""

from collections import Counter

import pytest

from onnx_near_misses import KINDS, compare


@pytest.mark.parametrize("kind", KINDS)
def test_near_misses(kind, subtests):
    outcomes = Counter()
    for seed in range(300 if kind == "Chain" else 80):
        with subtests.test(seed=seed):
            outcomes[compare(kind, seed)] += 1
    assert outcomes["taken"] >= 15, outcomes
    assert outcomes["handed back"] >= 10 or kind == "Scatter", outcomes
