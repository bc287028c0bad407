"""The KV caches over random trees of sequences, against attention over each whole sequence."""

from contextlib import nullcontext
from random import Random

import pytest
import torch

from tests.support.flash import FlashOnTheCpu
from torchft.kernels import flash_cache
from torchft.model import kv_cache
from torchft.model.pages import PagePool, PageTable
from torchft.model.state import Decoding, Prefill, Span

HEADS, KV_HEADS, DIM = 6, 2, 8
CPU = torch.device("cpu")


def expected_attention(q, history, window, sinks):
    """`history` is [tokens, keys and values, KV_HEADS, DIM], and its last tokens are those of `q`."""
    k, v = history.double().repeat_interleave(HEADS // KV_HEADS, 2).unbind(1)
    behind = torch.arange(len(k) - len(q), len(k))[:, None, None] - torch.arange(len(k))
    seen = (behind >= 0) & (behind < (window or len(k)))
    weights = (torch.einsum("qhd,khd->qhk", q.double(), k) / DIM**0.5).exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp())
    return torch.einsum("qhk,khd->qhd", weights / total, v)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("way", ["in place", "copies", "flash", "too wide for flash"])
def test_a_layer_and_its_borrower_attend_to_each_sequences_own_history(way, window, has_sinks, monkeypatch):
    monkeypatch.setattr(kv_cache, "GATHERED_TOKENS", 40)
    monkeypatch.setattr(flash_cache, "WIDEST_HEAD", DIM - 1 if way == "too wide for flash" else DIM)
    kind = flash_cache.FlashCache if "flash" in way else kv_cache.KVCache
    dtype = torch.float64 if way == "copies" else torch.float32
    cache, pool, draw = kind(HEADS, KV_HEADS, DIM, window), PagePool(4, window, 1, 1), Random(0)
    histories = {PageTable(pool): torch.empty(0, 2, KV_HEADS, DIM, dtype=dtype)}
    torch.manual_seed(0)
    for number in range(9):
        tables, decodes = list(histories), number % 3 > 0
        sizes = [1 if decodes else draw.randint(1, 9) for _ in tables]
        spans = [
            Span(table.length, table.length + size, 0) for table, size in zip(tables, sizes, strict=True)
        ]
        new = torch.randn(sum(sizes), 2, KV_HEADS, DIM, dtype=dtype)
        for table, own in zip(tables, new.split(sizes), strict=True):
            table.extend(len(own))
            histories[table] = torch.cat([histories[table], own])
        step = (Decoding if decodes else Prefill)(1, {window: tables}, CPU, spans)
        for state in cache, kv_cache.BorrowedKVCache(cache):
            q = torch.randn(sum(sizes), HEADS, DIM, dtype=dtype)
            sinks = torch.randn(sum(sizes), HEADS, 1) if has_sinks else None
            k, v = (new if state is cache else new * torch.nan).unbind(1)
            with FlashOnTheCpu() if way == "flash" else nullcontext():
                found = (state.for_decoding if decodes else state.for_prompts)(step)(q, k, v, sinks)
            for table, own in zip(tables, torch.arange(len(q)).split(sizes), strict=True):
                expected = expected_attention(
                    q[own], histories[table], window, sinks[own] if has_sinks else None
                )
                torch.testing.assert_close(found[own].double(), expected, atol=1e-5, rtol=0)
        parent = draw.choice(tables)
        length = draw.randint(0, parent.length)
        if parent.has_prefix(length) and number > 0:
            histories[parent.prefix(length)] = histories[parent][:length]
        if len(histories) > 3:
            parent.release()
            del histories[parent]
        for table in histories:
            table.slide()
    for table in histories:
        table.release()
    assert pool.used == 0
