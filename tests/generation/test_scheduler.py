"""The batched generator, against transformers."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.graphs import Tape, counting
from tests.support.llamas import FUSED, PLAIN, checks_for, random_llama, replies, some_prompts
from tests.support.reference import reference_of
from torchft.generation import cache, scheduler
from torchft.kernels import selection
from torchft.model import kv_cache
from torchft.model.args import RopeScaling

STOP_IDS = list(range(8))


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(cache, "GROWTH", 5)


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


@pytest.mark.parametrize("generator_devices", [{"cpu"}, set()], ids=["as on a CPU", "as on a GPU"])
def test_a_sampled_reply_does_not_depend_on_its_batch(generator_devices, monkeypatch):
    monkeypatch.setattr(scheduler, "GENERATOR_DEVICES", generator_devices)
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
    held, layer = [], kv_cache.KVCache._storage

    def watched(state, *args):
        held.append((tensor := layer(state, *args)).shape[1::2])
        return tensor

    monkeypatch.setattr(kv_cache.KVCache, "_storage", watched)
    replies(random_llama(), [[1] * 90, *([n] for n in range(30))], 10, budget=(300, 2048))
    assert max(rows * length for rows, length in held) <= 300
    assert max(rows for rows, _ in held) == 300 // 11


def test_a_sequence_that_overflows_does_not_spoil_the_next_in_its_row():
    llama, prompts = random_llama(), [[1, 2, 3, 4, 5, 96], [2] * 6, [3], [4] * 6]
    llama.model.embed_tokens.weight.data[96] = torch.nan
    found = replies(llama, prompts, 3, budget=(27, 2048))
    assert found[1:] == replies(llama, prompts[1:], 3)


def test_as_on_a_gpu_the_tokens_of_a_reply_and_of_near_seeds_are_independent(monkeypatch):
    monkeypatch.setattr(scheduler, "GENERATOR_DEVICES", set())
    tokens = torch.tensor(replies(random_llama(n_layers=1), [[5]] * 64, 50, temperature=1e30))
    # Of about 3,100 pairs of uniform tokens, one in 97 is equal: 32, with a deviation of 5.6.
    for equal in (
        tokens[1:] == tokens[:-1],
        tokens[:, 1:] == tokens[:, :-1],
        tokens[1:, :-1] == tokens[:-1, 1:],
    ):
        assert 12 < equal.sum() < 54


def test_extreme_temperatures_are_greedy_and_uniform():
    llama = random_llama()
    assert replies(llama, [[5]], temperature=1e-300) == replies(llama, [[5]])
    assert len(set(replies(llama, [[5]], temperature=1e300)[0])) > 15


def with_tape(**options):
    """A model that replays its decoding, the same model without that, and the rows of each recording."""
    recorded = []
    kernels = replace(FUSED, graph=counting(Tape, recorded))
    return random_llama(kernels=kernels, **options), random_llama(**options), recorded


def test_each_size_is_recorded_once_for_all_generations_unless_there_is_a_hook():
    llama, plain, recorded = with_tape()
    prompts, options = some_prompts(6), {"stop_ids": STOP_IDS}
    expected = replies(plain, prompts, 14, **options)
    with torch.inference_mode():
        assert replies(llama, prompts, 14, **options) == expected
    sizes = recorded[:]
    assert len(sizes) == len(set(sizes)) > 1
    assert replies(llama, prompts, 14, **options) == expected and recorded == sizes
    calls = []
    llama.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert replies(llama, prompts, 14, **options) == expected
    assert len(calls) == max(map(len, expected))


def test_a_replay_follows_weights_that_change_or_move_and_an_adapter_that_is_off():
    llama, plain, recorded = with_tape(adapter={})
    seen = []

    def check(recordings):
        expected = replies(plain, [[1, 2], [3]], 6)
        assert replies(llama, [[1, 2], [3]], 6) == expected and expected not in seen
        assert len(recorded) == recordings
        seen.append(expected)

    check(recordings=1)
    for model in llama, plain:
        model.blocks[0].mlp.up_proj.lora_B.data.neg_()
    check(recordings=1)
    for model in llama, plain:
        weight = model.blocks[1].mlp.down_proj.weight
        weight.data = -weight.data
    check(recordings=2)
    for model in llama, plain:
        model.blocks[0].mlp.up_proj.lora_scale = 0.0
    check(recordings=3)


def test_recordings_keep_neither_the_cache_nor_the_model(monkeypatch):
    tensors, layer = [], kv_cache.KVCache._storage

    def watched(state, *args):
        tensors.append(weakref.ref((tensor := layer(state, *args)).untyped_storage()))
        return tensor

    monkeypatch.setattr(kv_cache.KVCache, "_storage", watched)
    llama, _, recorded = with_tape()
    replies(llama, [[1, 2], [3]], 3)
    assert recorded and tensors and not any(tensor() is not None for tensor in tensors)
    model = weakref.ref(llama)
    del llama
    gc.collect()
    assert model() is None


def test_a_graph_that_misses_its_new_inputs_is_caught_at_start_up(monkeypatch, caplog):
    class Stale(Tape):
        def record(self, forward):
            pieces, result = super().record(forward)
            return [lambda: None, *pieces[1:]], result

    monkeypatch.setitem(selection.GRAPHS, "cpu", {"stale": Stale, "tape": Tape})
    assert selection.select_kernels(checks_for(), generates=True).model.graph is Tape
    assert "decoding: stale failed its check: the logits differ" in caplog.text
