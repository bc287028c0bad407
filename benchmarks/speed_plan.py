"""How long a rank takes to prepare a step of generated examples: python -m benchmarks.speed_plan"""

import timeit
from functools import partial

import numpy as np

from torchft.data.batches import build_micro_batch
from torchft.data.examples import Example, Outline, TokenSequence
from torchft.data.plan import plan_step

EXAMPLES, RANKS = 8192, 512


def outline(sequences, longest_prefix):
    """`sequences` to an example, scattered through the order, which is the worst case for pairs."""
    random, count = np.random.default_rng(0), EXAMPLES * sequences
    shared = np.append(0, random.integers(longest_prefix + 1, size=count - 1))
    length = longest_prefix + random.integers(50, 2000, count)
    return Outline(random.permutation(count) // sequences, length, length // 2, shared)


def milliseconds(work):
    return 1000 * np.median(timeit.repeat(work, number=1, repeat=7))


def cost_of_looking_for_prefixes(count=16, length=224):
    """On examples with nothing in common. The model then gets the same tree, so this is all of the cost."""
    tokens = np.random.default_rng(0).permutation(count * length).reshape(count, length)
    examples = [Example(id, (TokenSequence(row, np.arange(length) > 0),)) for id, row in enumerate(tokens)]
    step = Outline(np.arange(count), np.full(count, length), np.full(count, length - 1), np.zeros(count, int))

    def prepare(share):
        ((members,),) = plan_step(step, 1, 4096, share)
        return build_micro_batch([examples[member] for member in members], share=share, seed=0)

    assert prepare(True).paths.runs == prepare(False).paths.runs
    on, off = (milliseconds(partial(prepare, share)) for share in (True, False))
    print(f"{count} examples with nothing in common: {on:.2f} ms with sharing on, {off:.2f} ms with it off")


if __name__ == "__main__":
    cost_of_looking_for_prefixes()
    for name, step in [("unshared", outline(1, 0)), ("shared", outline(1, 500)), ("pairs", outline(2, 500))]:
        for budget in (512, 16384):
            took = milliseconds(partial(plan_step, step, RANKS, budget, True))
            print(f"{name:9} budget {budget:6}: {took:.0f} ms")
