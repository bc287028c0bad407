"""Conversations of several turns, against the model run over each whole turn."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.model.test_mixer import HYBRID, _toy_is_a_kind_of_layer  # noqa: F401
from tests.support.llamas import GEMMA, random_llama
from tests.support.pages import small_pages
from tests.support.ranks import run_ranks
from torchft.distributed.ranks import Ranks
from torchft.generation import conversations
from torchft.generation.cache import CacheBudget
from torchft.generation.generator import Generator
from torchft.generation.sampling import Sampling
from torchft.generation.user_code import Interrupted

PROMPTS = [[9] * 11 + [10 + index // 2] * 3 for index in range(4)]
SAMPLING = Sampling(5, temperature=1.0, measured=True)
MODELS = pytest.mark.parametrize("layers", [{}, GEMMA, HYBRID], ids=["full", "sliding", "recurrent"])


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    small_pages(monkeypatch)
    monkeypatch.setattr(conversations, "WAIT_SECONDS", 0)


def converse(llama, respond, prompts=PROMPTS, room=(10**6, 2048), lock_step=True, **options):
    """Each conversation's turns, and the positions of each forward pass."""
    tokenizer = SimpleNamespace(vocab_size=llama.args.vocab_size)
    text = SimpleNamespace(tokenizer=tokenizer, stop_ids=range(12), context_length=100)
    budget = CacheBudget.of(llama, torch.float32, most_tokens=room[0])
    generator = Generator(llama, text, torch.device("cpu"), budget, prefill_tokens=room[1], **options)
    passes = []
    with llama.register_forward_pre_hook(lambda _, args: passes.append(args[0].positions.tolist())):
        return generator.converse(prompts, SAMPLING, range(len(prompts)), respond, lock_step), passes


def tool(index, turn):
    """Adds a result to each of the first two turns."""
    return turn.prompt + turn.reply + [96] + [20 + index] * 8 if turn.prompt.count(96) < 2 else None


def forgetful(index, turn):
    """Does the same, but drops all of a reply but its first token."""
    return turn.prompt + turn.reply[:1] + [96] + [20 + index] * 8 if turn.prompt.count(96) < 2 else None


def replies_of(found):
    return [[turn.reply for turn in turns] for turns in found]


@torch.no_grad()
def assert_sampled_from(llama, found):
    assert [len(turns) for turns in found] == [3] * len(PROMPTS)
    for turn in (turn for turns in found for turn in turns):
        log_probs = llama.logits(turn.prompt + turn.reply)[len(turn.prompt) - 1 : -1].log_softmax(-1)
        assert turn.log_probs == pytest.approx(
            log_probs[range(len(turn.reply)), turn.reply].tolist(), abs=1e-4
        )


@MODELS
def test_no_token_is_computed_twice(layers):
    llama = random_llama(**layers)
    found, passes = converse(llama, tool, room=(10**6, 7))
    assert_sampled_from(llama, found)
    # Each conversation computes its prompt's last token, for the logits, and never its last reply's.
    assert sum(map(len, passes)) == 11 + 2 * 2 + sum(turns[-1].length - 14 for turns in found)


@MODELS
def test_a_prompt_that_drops_a_part_of_the_history_reuses_the_rest_where_it_can(layers):
    llama = random_llama(**layers)
    found, passes = converse(llama, forgetful)
    assert_sampled_from(llama, found)
    if not layers:
        assert sum(positions.count(0) for positions in passes) == 1


@pytest.mark.slow
@MODELS
@pytest.mark.parametrize("respond", [tool, forgetful])
def test_a_cache_with_room_for_only_some_gives_the_same_replies(layers, respond):
    llama = random_llama(**layers)
    expected = replies_of(converse(llama, respond)[0])
    for room, lock_step in ((64, 2048), True), ((64, 5), False), ((1, 2048), True):
        assert replies_of(converse(llama, respond, room=room, lock_step=lock_step)[0]) == expected


class SlowTools:
    """Responds with futures, each of which finishes after so many of the generator's checks for a stop."""

    def __init__(self, delays):
        self.delays, self.now, self.pending = delays, 0, {}

    def __call__(self, index, turn):
        self.pending[future := Future()] = (self.now + self.delays[index], tool(index, turn))
        return future

    def tick(self):
        self.now += 1
        for future, (due, result) in list(self.pending.items()):
            if due <= self.now:
                future.set_result(result)
                del self.pending[future]


def converse_slowly(llama, delays, **options):
    tools = SlowTools(delays)
    return converse(llama, tools, check_stop=tools.tick, **options)


def test_in_lock_step_no_bit_depends_on_when_tools_finish():
    llama = random_llama()
    runs = [converse_slowly(llama, delays, room=(100, 2048)) for delays in ([1, 9, 30, 2], [40, 1, 1, 7])]
    first, second = ([[vars(turn) for turn in turns] for turns in found] for found, _ in runs)
    assert first == second and runs[0][1] == runs[1][1]


@pytest.mark.parametrize("cache_tokens", [10**6, 1])
def test_otherwise_a_slow_tool_holds_up_no_other_conversation_and_changes_no_token(cache_tokens):
    llama, ended = random_llama(), []

    class Noting(SlowTools):
        def __call__(self, index, turn):
            ended.append(index)
            return super().__call__(index, turn)

    tools = Noting([200, 1, 1, 1])
    found, _ = converse(llama, tools, room=(cache_tokens, 2048), lock_step=False, check_stop=tools.tick)
    assert ended[-2:] == [0, 0]
    assert replies_of(found) == replies_of(converse(llama, tool)[0])


@MODELS
def test_a_rank_with_no_conversation_makes_the_passes_of_the_others(layers):
    busy = iter([True, True, False])
    ranks = SimpleNamespace(any=lambda *flags: (False, next(busy), False))
    assert converse(random_llama(**layers), tool, [], ranks=ranks) == ([], [[0], [0]])


def test_a_full_context_ends_a_conversation_and_the_same_prompt_gets_a_new_reply():
    prompts = iter([[9] * 14, [9] * 100])
    ((first, second),), _ = converse(random_llama(), lambda *_: next(prompts), [[9] * 14])
    assert first.reply != second.reply


def test_a_stop_ends_a_plain_tool_that_hangs():
    events = []

    def hangs(index, turn):
        events.append("began")
        threading.Event().wait(10)
        events.append("went on")

    def check_stop():
        if events:
            raise Interrupted

    with pytest.raises(Interrupted):
        converse(random_llama(), hangs, PROMPTS[:1], check_stop=check_stop)
    assert events == ["began"]


def sharded_conversations():
    """Rank 0 has all but one of the conversations, and rank 1's tool is slow."""
    llama, ranks = random_llama(), Ranks()
    for module in *llama.blocks, llama:
        fully_shard(module, mesh=init_device_mesh("cpu", (ranks.size,)), reshard_after_forward=True)
    tools = SlowTools([1 + 20 * ranks.rank] * 3)
    prompts = PROMPTS[: 1 if ranks.rank else 3]
    return replies_of(converse(llama, tools, prompts, ranks=ranks, check_stop=tools.tick)[0])


@pytest.mark.slow
def test_a_sharded_models_ranks_stay_in_step_while_one_is_paused():
    expected = replies_of(converse(random_llama(), tool)[0])
    assert run_ranks(2, sharded_conversations) == [expected[:3], expected[:1]]
