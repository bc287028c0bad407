"""How long a rank takes to plan a step of generated lengths: python -m benchmarks.speed_plan"""

import timeit
from functools import partial

import numpy as np

from torchft.data.examples import Outline
from torchft.data.plan import plan_step

EXAMPLES, RANKS = 8192, 512


def outline(sequences, longest_prefix):
    """`sequences` to an example, scattered through the order, which is the worst case for pairs."""
    random, count = np.random.default_rng(0), EXAMPLES * sequences
    shared = np.append(0, random.integers(longest_prefix + 1, size=count - 1))
    length = longest_prefix + random.integers(50, 2000, count)
    return Outline(random.permutation(count) // sequences, length, length // 2, shared)


if __name__ == "__main__":
    for name, step in [("unshared", outline(1, 0)), ("shared", outline(1, 500)), ("pairs", outline(2, 500))]:
        for budget in (512, 16384):
            seconds = timeit.repeat(partial(plan_step, step, RANKS, budget, True), number=1, repeat=7)
            print(f"{name:9} budget {budget:6}: {1000 * np.median(seconds):.0f} ms")
