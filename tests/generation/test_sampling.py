"""Drawing tokens: the distribution, and the noise that a GPU uses."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from torchft.generation.sampling import (
    Sampling,
    draw_with_generators,
    draw_with_keys,
    gumbel_noise,
    random_bits,
    sample,
)

DRAWS = {
    "generators": lambda seeds: partial(
        draw_with_generators, [torch.Generator().manual_seed(x) for x in seeds]
    ),
    "keys": lambda seeds: partial(draw_with_keys, list(seeds)),
}


def assert_counts_fit(counts, probabilities):
    """Pearson's statistic is within 4 standard deviations of its mean."""
    expected, freedom = probabilities * counts.sum(), counts.numel() - 1
    assert abs(((counts - expected) ** 2 / expected).sum() - freedom) < 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize(
    "sampling", [(0.7, 1.0, 0), (1.5, 0.8, 0), (1.0, 1.0, 3), (2.0, 0.6, 5), (1.0, 1e-9, 99)]
)
def test_tokens_are_drawn_as_often_as_transformers_would(sampling, draw):
    (temperature, top_p, top_k), draws = sampling, 4000
    logits = scores = torch.randn(1, 10, generator=torch.Generator().manual_seed(0))
    for warp in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 10), TopPLogitsWarper(top_p):
        scores = warp(None, scores)
    tokens = sample(logits.expand(draws, -1), Sampling(None, *sampling), draw(range(draws)))
    found, expected = tokens.bincount(minlength=10) / draws, scores[0].softmax(-1)
    assert (found > 0).equal(expected > 0)
    assert (found - expected).abs().max() < 0.025


def test_keys_draw_from_the_softmax_over_several_blocks():
    """The blocks' totals differ, and the last block is not full."""
    logits = torch.randn(300, generator=torch.Generator().manual_seed(0)) / 2 + torch.linspace(1, -1, 300)
    tokens = sample(logits.expand(30_000, -1), Sampling(temperature=1.0), DRAWS["keys"](range(30_000)))
    assert_counts_fit(tokens.bincount(minlength=300), logits.softmax(0))


def test_the_bits_are_splitmix64s():
    def splitmix64(state):
        while True:
            z = state = (state + 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield z ^ z >> 31

    keys = [0, 1234567, 2**63 - 1]
    found = [[x % 2**64 for x in row] for row in random_bits(torch.tensor(keys), 50).tolist()]
    assert found == [[next(outputs) for _ in range(50)] for outputs in map(splitmix64, keys)]
    assert found[0][0] == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("dim", [0, 1], ids=["keys", "counters"])
def test_neighbours_get_independent_gumbel_noise(dim):
    quantiles = (-(-gumbel_noise(random_bits(torch.arange(400), 400))).exp()).exp()
    first, second = (quantiles * 16).long().unflatten(dim, (-1, 2)).unbind(dim + 1)
    assert_counts_fit((16 * first + second).flatten().bincount(minlength=256), torch.tensor(1 / 256))


def test_the_noise_is_finite_and_reaches_far_into_its_tail():
    assert gumbel_noise(torch.tensor([0, -1])).tolist() == pytest.approx([-3.604, 36.737], abs=1e-3)


def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary():
    logits = torch.zeros(3, 130)
    logits[0], logits[1, 129], logits[2] = torch.nan, torch.inf, -torch.inf
    assert sample(logits, Sampling(temperature=1.0), DRAWS["keys"](range(3))).max() < 130


def test_the_operators_do_not_grow_with_the_batch():
    class Count(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += 1
            return operator(*args, **kwargs or {})

    def operators(rows):
        with Count() as counted:
            sample(torch.zeros(rows, 300), Sampling(temperature=1.0, top_p=0.9), DRAWS["keys"](range(rows)))
        return counted.count

    assert operators(64) == operators(2)
