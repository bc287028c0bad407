"""The batched generator, against transformers."""

import random
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.llamas import FUSED, PLAIN, checks_for, random_llama, replies
from tests.support.reference import reference_of
from torchft.kernels import selection, startup_check
from torchft.model import kv_cache
from torchft.model.args import RopeScaling
from torchft.model.sampling import Sampling, sample

STOP_IDS = list(range(8))


def some_prompts(count=12):
    """Of unequal lengths. Some share a prefix, one is a prefix of another, and two are equal."""
    draw = random.Random(0)
    own = [[draw.randrange(97) for _ in range(draw.randint(1, 20))] for _ in range(count - 3)]
    prompts = [[9] * draw.choice([0, 10]) + tail for tail in own]
    return [*prompts, [9] * 4, prompts[0], [5] * 70]


def trace(forward):
    """Like a CUDA graph, a trace keeps every value that Python computed, and fails on a host read."""
    forward()
    return make_fx(forward)()


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(kv_cache, "GROWTH", 5)
    monkeypatch.setattr(startup_check, "GROWTH", 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "kernels"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": RopeScaling(8.0, 1.0, 4.0, 8192)}, FUSED),
        ("qwen3", {"qk_norm": True, "head_dim": 32}, PLAIN),
    ],
)
def test_greedy_replies_equal_transformers_under_any_budget(family, changes, kernels):
    llama, prompts = random_llama(kernels=kernels, **changes), some_prompts()
    reference = reference_of(llama, family)
    expected = [
        reference.generate(torch.tensor([each]), max_new_tokens=20, eos_token_id=STOP_IDS)[
            0, len(each) :
        ].tolist()
        for each in prompts
    ]
    assert len(set(map(len, expected))) > 3
    for budget in (10**6, 2048), (250, 7), (1, 2048):
        assert replies(llama, prompts, 20, stop_ids=STOP_IDS, budget=budget) == expected


def test_a_sampled_reply_does_not_depend_on_its_batch():
    llama, prompts = random_llama(), some_prompts()
    options = {"stop_ids": STOP_IDS, "temperature": 1.5, "top_k": 50, "top_p": 0.95}
    together = replies(llama, prompts, 12, budget=(250, 16), **options)
    assert together == [replies(llama, [x], 12, seeds=[seed], **options)[0] for seed, x in enumerate(prompts)]
    assert together[0] != together[-2]  # the same prompt with another seed


def test_there_is_no_padding_a_prefix_is_computed_once_and_a_free_row_is_filled():
    llama, passes = random_llama(), []
    llama.register_forward_pre_hook(lambda _, args: passes.append(args[0].positions.tolist()))
    prompts = [[9] * 40 + [first, 1] for first in range(20)]
    found = replies(llama, prompts, 20, stop_ids=STOP_IDS, budget=(5 * 62, 2048))
    assert sum(map(len, passes)) == 40 + 20 * 2 + sum(len(reply) - 1 for reply in found)
    last_start = max(index for index, positions in enumerate(passes) if 40 in positions)
    assert {len(positions) for positions in passes[:last_start] if 40 not in positions} == {4}


def test_the_cache_keeps_to_its_budget_and_one_long_prompt_does_not_shrink_the_batch(monkeypatch):
    held, layer = [], kv_cache.KVCache._layer

    def watched(cache, *args):
        held.append((tensor := layer(cache, *args)).shape[1::2])
        return tensor

    monkeypatch.setattr(kv_cache.KVCache, "_layer", watched)
    replies(random_llama(), [[1] * 90, *([n] for n in range(30))], 10, budget=(300, 2048))
    assert max(rows * length for rows, length in held) <= 300
    assert max(rows for rows, _ in held) == 300 // 11


def test_a_sequence_that_overflows_does_not_spoil_the_next_in_its_row():
    llama, prompts = random_llama(), [[1, 2, 3, 4, 5, 96], [2] * 6, [3], [4] * 6]
    llama.model.embed_tokens.weight.data[96] = torch.nan
    found = replies(llama, prompts, 3, budget=(27, 2048))
    assert found[1:] == replies(llama, prompts[1:], 3)


@pytest.mark.parametrize(
    "sampling", [(0.7, 1.0, 0), (1.5, 0.8, 0), (1.0, 1.0, 3), (2.0, 0.6, 5), (1.0, 1e-9, 99)]
)
def test_tokens_are_drawn_as_often_as_transformers_would(sampling):
    (temperature, top_p, top_k), draws = sampling, 4000
    logits = scores = torch.randn(1, 10, generator=torch.Generator().manual_seed(0))
    for warp in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 10), TopPLogitsWarper(top_p):
        scores = warp(None, scores)
    generators = [torch.Generator().manual_seed(seed) for seed in range(draws)]
    found = sample(logits.expand(draws, -1), Sampling(*sampling), generators).bincount(minlength=10) / draws
    expected = scores[0].softmax(-1)
    assert (found > 0).equal(expected > 0)
    assert (found - expected).abs().max() < 0.025


def test_extreme_temperatures_are_greedy_and_uniform():
    llama = random_llama()
    assert replies(llama, [[5]], temperature=1e-300) == replies(llama, [[5]])
    assert len(set(replies(llama, [[5]], temperature=1e300)[0])) > 15


@pytest.mark.slow
def test_replayed_decoding_gives_the_same_replies_unless_there_is_a_hook():
    llama, prompts, recorded = random_llama(n_layers=1), some_prompts(6), []
    expected = replies(llama, prompts, 9, stop_ids=STOP_IDS)
    llama.kernels = replace(llama.kernels, graph=lambda forward: recorded.append(1) or trace(forward))
    assert replies(llama, prompts, 9, stop_ids=STOP_IDS) == expected
    assert len(recorded) > 1
    recorded.clear()
    llama.blocks[0].mlp.register_forward_hook(lambda *_: None)
    assert replies(llama, prompts, 9, stop_ids=STOP_IDS) == expected and not recorded


@pytest.mark.slow
def test_a_graph_that_misses_its_new_inputs_is_caught_at_start_up(monkeypatch, caplog):
    def stale(forward):
        result = forward()
        return lambda: result

    monkeypatch.setitem(selection.GRAPHS, "cpu", {"stale": stale, "trace": trace})
    assert selection.select_kernels(checks_for(), generates=True).model.graph is trace
    assert "decoding: stale failed its check: the logits differ" in caplog.text
