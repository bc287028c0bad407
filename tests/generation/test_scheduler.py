"""The batched generator, against transformers."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.graphs import Tape, counting
from tests.support.llamas import FUSED, GEMMA, PLAIN, checks_for, random_llama, replies, some_prompts
from tests.support.pages import small_pages
from tests.support.reference import reference_of
from torchft.generation import scheduler
from torchft.kernels import selection
from torchft.model import kv_cache
from torchft.model.args import RopeScaling

STOP_IDS = list(range(8))


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    small_pages(monkeypatch)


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


def test_there_is_no_padding_a_prefix_is_computed_once_and_a_free_row_is_filled(monkeypatch):
    monkeypatch.setitem(scheduler.MOST_ROWS, "cpu", 4)
    llama, passes = random_llama(), []
    llama.register_forward_pre_hook(lambda _, args: passes.append(args[0].positions.tolist()))
    prompts = [[9] * 40 + [first, 1] for first in range(20)]
    found = replies(llama, prompts, 20, stop_ids=STOP_IDS)
    assert sum(map(len, passes)) == 40 + 20 * 2 + sum(len(reply) - 1 for reply in found)
    last_start = max(index for index, positions in enumerate(passes) if 40 in positions)
    assert {len(positions) for positions in passes[:last_start] if 40 not in positions} == {4}


def watch_caches(monkeypatch):
    """Returns a list that gets each layer's window and keys whenever it allocates them."""
    allocated, grow = [], kv_cache.KVCache._grow

    def watched(state, *args):
        grow(state, *args)
        allocated.append((state.window, state._keys))

    monkeypatch.setattr(kv_cache.KVCache, "_grow", watched)
    return allocated


def tokens_and_rows(monkeypatch, llama, prompts, max_tokens, **options):
    """The most tokens that a layer's cache had room for, by window, and the most rows decoded at once."""
    allocated, rows, decode = watch_caches(monkeypatch), [], scheduler.Batch._decode
    monkeypatch.setattr(scheduler.Batch, "_decode", lambda batch: rows.append(len(x := decode(batch))) or x)
    replies(llama, prompts, max_tokens, **options)
    return {window: keys.shape[0] * keys.shape[1] for window, keys in allocated}, max(rows)


def test_the_cache_keeps_to_its_budget_and_one_long_prompt_does_not_shrink_the_batch(monkeypatch):
    prompts = [[1] * 90, *([n] for n in range(30))]
    tokens, rows = tokens_and_rows(monkeypatch, random_llama(), prompts, 8, budget=(300, 2048))
    assert tokens == {None: 300} and rows > (300 - 100) // 8


def test_a_shared_prefix_is_held_once(monkeypatch):
    prompts = [[first] * 40 for first in range(2) for _ in range(8)]
    tokens, rows = tokens_and_rows(monkeypatch, random_llama(), prompts, 4, budget=(2 * 40 + 16 * 4, 2048))
    assert (tokens, rows) == ({None: 2 * 40 + 16 * 4}, 16)


def test_a_sliding_layer_keeps_only_its_window(monkeypatch):
    tokens, rows = tokens_and_rows(monkeypatch, random_llama(**GEMMA), [[1] * 4, [2] * 4], 61)
    assert (tokens, rows) == ({7: 2 * 16 + 4, None: 2 * 64 + 4}, 2)


def test_a_reply_that_loses_its_room_to_an_older_one_goes_on_as_it_would_have():
    llama, prompts, computed = random_llama(), [[1, 2], [3], [4, 5, 6]], []
    expected = replies(llama, prompts, 24, temperature=1.0)
    llama.register_forward_pre_hook(lambda _, args: computed.append(len(args[0].tokens)))
    assert replies(llama, prompts, 24, temperature=1.0, budget=(44, 2048)) == expected
    assert computed[:2] == [6, 3] and sum(computed) > 6 + 3 * 23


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
    allocated = watch_caches(monkeypatch)
    llama, _, recorded = with_tape()
    replies(llama, [[1, 2], [3]], 3)
    tensors = [weakref.ref(keys.untyped_storage()) for _, keys in allocated]
    allocated.clear()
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
