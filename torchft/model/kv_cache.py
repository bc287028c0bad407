"""Attention's state in generation, in plain PyTorch: the keys and values of earlier tokens, in pages.

pages.py says which slots of the cache hold which sequence's tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.model.attention import attend_to_history, sdpa_without_cudnn, softmax_with_sinks
from torchft.model.pages import PagePool
from torchft.model.state import BoundState, Decoding, LayerState, Prefill, StatePass, StateSize

GATHERED_TOKENS = 2**15  # of the cache that are copied out at a time, unless one sequence has more

# Attention over the cache in one pass. It takes q and the sinks, if any, and returns the shape of q.
Reader = Callable[[Tensor, Tensor | None], Tensor]


class Slots(NamedTuple):
    """`Slots` index a layer's keys or values, which are [pages, page_size, kv_heads, head_dim]."""

    pages: Tensor
    offsets: Tensor

    @classmethod
    def on_device(cls, step: StatePass, slots: np.ndarray, pool: PagePool) -> "Slots":
        return cls(*step.on_device(np.stack(np.divmod(slots, pool.page_size))))


class KVCache(LayerState):
    """A `KVCache` holds one layer's keys and values. A prefix that sequences share is held once.

    The operands are q, [tokens, heads, head_dim], k and v, [tokens, kv_heads, head_dim], and optionally
    attention sinks, [tokens, heads, 1]. A query sees the last `window` tokens, its own among them, or else
    all earlier ones.
    """

    can_rewind = True

    def __init__(self, heads: int, kv_heads: int, head_dim: int, window: int | None) -> None:
        self.mixed_shape = (heads, head_dim)
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_dim = head_dim
        self.window = window
        self._keys = torch.empty(0)  # [pages, page_size, kv_heads, head_dim], as are the values
        self._values = torch.empty(0)

    def size(self, dtype: torch.dtype) -> StateSize:
        return StateSize(per_token=2 * self.kv_heads * self.head_dim * dtype.itemsize, per_sequence=0)

    def for_prompts(self, step: Prefill) -> BoundState:
        slots = step.once(_prompts_slots, self.window)
        return partial(self._write_and_read, step.pool(self.window), slots, self.prompts_reader(step))

    def for_decoding(self, step: Decoding) -> BoundState:
        slots = step.once(_decoding_slots, self.window)
        return partial(self._write_and_read, step.pool(self.window), slots, self.decoding_reader(step))

    def prompts_reader(self, step: Prefill) -> Reader:
        """Get ready to attend in a pass over prompts, once its keys and values are in the cache."""
        return partial(self._attend_span_by_span, step.sizes, step.once(_histories, self.window))

    def decoding_reader(self, step: Decoding) -> Reader:
        """Get ready to attend in a decoding pass, once its keys and values are in the cache."""

        def attend(q: Tensor, sinks: Tensor | None) -> Tensor:
            if self._reads_in_place(q):
                return self._attend_in_place(step, q, sinks)
            return self._attend_to_copies(step, q, sinks)

        return attend

    def _write_and_read(
        self,
        pool: PagePool,
        slots: Slots,
        read: Reader,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if len(self._keys) < pool.capacity:
            self._grow(pool, k)
        self._write(slots, k, v)
        return read(q, sinks)

    def _write(self, slots: Slots, k: Tensor, v: Tensor) -> None:
        self._keys[slots] = k
        self._values[slots] = v

    def _reads_in_place(self, operand: Tensor) -> bool:
        """Return whether decoding uses `_attend_in_place`, which is fast and exact only on a CPU in fp32."""
        return operand.is_cpu and operand.dtype == torch.float32

    def _grow(self, pool: PagePool, k: Tensor) -> None:
        """Allocate as many pages as `pool` has, on the device and in the dtype of `k`, and keep the old."""
        pages = pool.capacity
        if self._reads_in_place(k):
            # The system gives memory only to the pages that get written, and the rest is never used.
            keys = k.new_empty(pages, self.kv_heads, self.head_dim, pool.page_size).permute(0, 3, 1, 2)
            values = k.new_empty(pages, self.kv_heads, pool.page_size, self.head_dim).transpose(1, 2)
        else:
            keys, values = k.new_zeros(2, pages, pool.page_size, self.kv_heads, self.head_dim)
        if old_pages := len(self._keys):
            keys[:old_pages] = self._keys
            values[:old_pages] = self._values
        self._keys = keys
        self._values = values

    def _attend_span_by_span(
        self, sizes: list[int], histories: list[Slots], q: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Attend from each span's queries, of which there are `sizes`, to a copy of its history."""
        by_span = [None] * len(sizes) if sinks is None else sinks.split(sizes)
        outputs = []
        for queries, slots, own_sinks in zip(q.split(sizes), histories, by_span, strict=True):
            keys = self._keys[slots].contiguous()
            outputs.append(attend_to_history(queries, keys, self._values[slots], self.window, own_sinks))
        return torch.cat(outputs)

    def _attend_in_place(self, step: Decoding, q: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend from one query a row without copying the cache, by two calls of `embedding_bag`.

        That operator sums weighted rows of a table, wherever they lie. A page's scores are such a sum, of its
        keys' components weighted by the query's, and the output is such a sum of values.
        """
        _, seen = step.once(_seen_slots, self.window)
        key_rows, value_rows = step.once(_bag_rows, self.window, self.heads, self.kv_heads, self.head_dim)
        components = self._keys.permute(0, 2, 3, 1).flatten(0, 2)  # [pages * kv_heads * head_dim, page_size]
        scaled = (q * self.head_dim**-0.5)[:, :, None].expand_as(key_rows)  # [rows, heads, pages, head_dim]
        scores = weighted_sums(components, key_rows, scaled).flatten(2)  # [rows, heads, slots]
        weights = attention_weights(scores.masked_fill_(~seen[:, None], -torch.inf), sinks)
        return weighted_sums(self._values.transpose(1, 2).flatten(0, 2), value_rows, weights)

    def _attend_to_copies(self, step: Decoding, q: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend from one query a row to copies of the rows' keys and values, a few rows at a time."""
        slots, seen = step.once(_seen_slots, self.window)
        # The heads that share a key head stand in for a sequence of queries, so that keys are read once.
        by_kv_head = (self.kv_heads, -1)
        grouped = q.unflatten(1, by_kv_head)  # [rows, kv_heads, heads of each, head_dim]
        at_a_time = max(GATHERED_TOKENS // seen.shape[1], 1)
        outputs = []
        for first in range(0, len(q), at_a_time):
            rows = slice(first, first + at_a_time)
            own_slots = (slots.pages[rows], slots.offsets[rows])
            keys = self._keys[own_slots].transpose(1, 2)  # [rows, kv_heads, slots, head_dim]
            values = self._values[own_slots].transpose(1, 2)
            mask = seen[rows, None, None]
            if sinks is None:
                outputs.append(sdpa_without_cudnn(grouped[rows], keys, values, mask))
            else:
                scores = (grouped[rows] * self.head_dim**-0.5 @ keys.mT).masked_fill_(~mask, -torch.inf)
                outputs.append(softmax_with_sinks(scores, sinks[rows].unflatten(1, by_kv_head)) @ values)
        return torch.cat(outputs).flatten(1, 2)


class BorrowedKVCache(LayerState):
    """A `BorrowedKVCache` is the state of a layer that attends to an earlier layer's keys and values.

    It holds nothing. Its queries have the shape of the lender's, and any keys and values after them are
    ignored, since the lender has stored them.
    """

    can_rewind = True

    def __init__(self, lender: LayerState) -> None:
        assert isinstance(lender, KVCache)
        self.mixed_shape = lender.mixed_shape
        self.window = lender.window
        self._lender = lender

    def size(self, dtype: torch.dtype) -> StateSize:
        return StateSize(per_token=0, per_sequence=0)

    def for_prompts(self, step: Prefill) -> BoundState:
        return partial(_only_read, self._lender.prompts_reader(step))

    def for_decoding(self, step: Decoding) -> BoundState:
        return partial(_only_read, self._lender.decoding_reader(step))


def _only_read(
    read: Reader, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, sinks: Tensor | None = None
) -> Tensor:
    return read(q, sinks)


def attention_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Take the softmax of `scores`, [..., keys], beside the `sinks`, [..., 1], if there are any."""
    return scores.softmax(-1) if sinks is None else softmax_with_sinks(scores, sinks)


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Sum the `rows`, [..., n], of `table`, [all rows, width], times `weights`, [..., n]: [..., width]."""
    sums = F.embedding_bag(rows.flatten(0, -2), table, mode="sum", per_sample_weights=weights.flatten(0, -2))
    return sums.unflatten(0, rows.shape[:-1])


def _prompts_slots(step: Prefill, window: int | None) -> Slots:
    """Return the slots of a pass's tokens, [tokens]. They are the last of each span's history."""
    runs = step.runs(window)
    histories = np.split(runs.slots, np.cumsum(runs.lengths)[:-1])
    slots = np.concatenate([history[-size:] for history, size in zip(histories, step.sizes, strict=True)])
    return Slots.on_device(step, slots, step.pool(window))


def _decoding_slots(step: Decoding, window: int | None) -> Slots:
    """Return the slots of a pass's tokens, [rows]."""
    return Slots.on_device(step, step.runs(window).last_slots, step.pool(window))


def _histories(step: Prefill, window: int | None) -> list[Slots]:
    """List for each span the slots of all the tokens that its queries see, in order."""
    runs = step.runs(window)
    lengths = runs.lengths.tolist()
    pages, offsets = Slots.on_device(step, runs.slots, step.pool(window))
    return list(map(Slots, pages.split(lengths), offsets.split(lengths)))


def _seen_slots(step: Decoding, window: int | None) -> tuple[Slots, Tensor]:
    """Return the slots of each row's pages, and a mask of those that its query sees: each [rows, slots].

    A mask would not hide another sequence's NaN, so a slot that is not seen is replaced by the query's own.
    """
    runs = step.runs(window)
    page_size = step.pool(window).page_size
    starts, is_run = runs.by_sequence(runs.starts)  # [rows, pages]
    counts, _ = runs.by_sequence(runs.counts)
    first, end = step.on_device(np.stack([starts, starts + counts * is_run]))[..., None]
    slots = (
        first - first % page_size + torch.arange(page_size, device=step.device)
    )  # [rows, pages, page_size]
    seen = ((slots >= first) & (slots < end)).flatten(1)
    slots = slots.flatten(1).where(seen, step.on_device(runs.last_slots)[:, None])
    return Slots(slots // page_size, slots % page_size), seen


def _bag_rows(
    step: Decoding, window: int | None, heads: int, kv_heads: int, head_dim: int
) -> tuple[Tensor, Tensor]:
    """Return the rows that `KVCache._attend_in_place` sums, on the CPU.

    Those of the keys are [rows, heads, pages, head_dim], and those of the values [rows, heads, slots].
    """
    runs = step.runs(window)
    page_size = step.pool(window).page_size
    kv_head = (torch.arange(heads, dtype=torch.int32) // (heads // kv_heads))[:, None]  # [heads, 1]
    pages = step.on_device(runs.by_sequence(runs.starts // page_size)[0], torch.int32)
    first_components = (pages[:, None] * kv_heads + kv_head) * head_dim  # [rows, heads, pages]
    key_rows = first_components[..., None] + torch.arange(head_dim, dtype=torch.int32)
    slots, _ = step.once(_seen_slots, window)
    of_first_head = (slots.pages * kv_heads * page_size + slots.offsets).int()  # [rows, slots]
    return key_rows, of_first_head[:, None] + kv_head * page_size
