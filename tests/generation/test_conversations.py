"""Conversations of several turns, against each turn's prompt answered alone."""

from concurrent.futures import Future
from types import SimpleNamespace

import torch

from tests.support.llamas import random_llama, replies
from torchft.generation.cache import CacheBudget
from torchft.generation.generator import Generator
from torchft.generation.sampling import Sampling


def generator_of(llama, cache_tokens=10**6, prefill_tokens=2048):
    tokenizer = SimpleNamespace(vocab_size=llama.args.vocab_size)
    text = SimpleNamespace(tokenizer=tokenizer, stop_ids=range(8), context_length=200)
    budget = CacheBudget.of(llama, torch.float32, most_tokens=cache_tokens)
    return Generator(llama, text, torch.device("cpu"), budget, prefill_tokens=prefill_tokens)


def test_each_turn_is_the_reply_to_its_whole_prompt():
    llama = random_llama()

    def respond(index, turn):
        future = Future()
        future.set_result(turn.prompt + turn.reply + [20 + index] * 9 if len(turn.prompt) < 15 else None)
        return future

    conversations = generator_of(llama).converse([[9, 10], [11] * 14], Sampling(3), [0, 1], respond)
    turns = [turn for conversation in conversations for turn in conversation]
    assert list(map(len, conversations)) == [3, 2]
    assert [turn.reply for turn in turns] == replies(llama, [t.prompt for t in turns], 3, stop_ids=range(8))
