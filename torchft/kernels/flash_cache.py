"""A KV cache that FlashAttention reads in place: one variable-length call for each block and pass."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.kernels.attention import flash_window
from torchft.model.kv_cache import KVCache
from torchft.model.state import BoundState, Decoding, Prefill, StatePass


class _Reading(NamedTuple):
    """A `_Reading` holds the arguments that tell flash which slots each sequence's queries attend to."""

    query_offsets: Tensor  # [sequences + 1]
    key_offsets: Tensor  # [sequences + 1]
    most_queries: int
    most_keys: int
    key_counts: Tensor  # [sequences]. Without these, a sequence's keys would run on to the next one's offset
    window: int | None


class _Writing(NamedTuple):
    """A `_Writing` says how a pass over prompts fills its rows."""

    carried: int  # how many positions it takes from the prompt before
    sources: Tensor  # indexes into those positions, followed by the pass's tokens
    slots: Tensor  # where each source goes
    rows: slice  # that get a new sequence, apart from the row for prompts


class FlashCache(KVCache):
    """A `FlashCache` is a `KVCache` that is laid out as flash reads it, with positions before heads.

    A slot is a position of a row, numbered through all the rows: row * capacity + position.
    """

    def for_prompts(self, step: Prefill) -> BoundState:
        return partial(
            self._start, step, step.once(_prompt_writing), step.once(_prompt_reading, self._window)
        )

    def for_decoding(self, step: Decoding) -> BoundState:
        return partial(
            self._extend, step, step.once(_decoding_slots), step.once(_decoding_reading, self._window)
        )

    @classmethod
    def move(cls, states: Sequence[Self], source: int, row: int) -> None:
        layers = [state._stored for state in states]
        torch._foreach_copy_([layer[row] for layer in layers], [layer[source] for layer in layers])

    def _start(
        self, step: Prefill, writing: _Writing, reading: _Reading, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Write each prompt's keys and values to its row, shared prefixes included, and attend to them."""
        stored = self._storage(step, k)
        known = torch.cat([stored[-1, : writing.carried], torch.stack([k, v], 1)])
        # FlashAttention 3 and 4 read whole tiles, and a mask would not hide an earlier sequence's NaN.
        stored[writing.rows].zero_()
        stored[-1].zero_()
        by_slot = stored.flatten(0, 1)
        by_slot.index_copy_(0, writing.slots, known.index_select(0, writing.sources))
        return _attend(q, by_slot, reading)

    def _extend(
        self, step: Decoding, slots: Tensor, reading: _Reading, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Write each row's new key and value to its slot, and attend to the row."""
        by_slot = self._storage(step, k).flatten(0, 1)
        by_slot.index_copy_(0, slots, torch.stack([k, v], 1))
        return _attend(q, by_slot, reading)

    def _storage(self, step: StatePass, k: Tensor) -> Tensor:
        """Return the cache, [rows + 1, capacity, keys and values, kv_heads, head_dim], grown for `step`."""
        if not self._stored.numel():
            self._stored = k.new_zeros(step.rows + 1, step.capacity, 2, self._kv_heads, self._head_dim)
        elif missing := step.capacity - self._stored.shape[1]:
            self._stored = F.pad(self._stored, (0, 0, 0, 0, 0, 0, 0, missing))
        return self._stored


def _span_rows(step: Prefill) -> list[int]:
    """List the row of each span. A prompt that is not complete yet is in the last row only."""
    return [step.rows if span.row is None else span.row for span in step.spans]


def _prompt_writing(step: Prefill) -> _Writing:
    """Work out where each position of the pass's prompts comes from, and to which slots it goes."""
    carried = step.spans[0].start
    known = carried  # how many sources there are so far
    prompt = np.arange(carried)  # the source of each position of the newest prompt
    sources_by_row = {}
    for span, row, size in zip(step.spans, _span_rows(step), step.sizes, strict=True):
        # A span's prompt is a prefix of the one before, and then tokens of its own.
        prompt = np.concatenate([prompt[: span.start], np.arange(known, known + size)])
        sources_by_row[row] = prompt
        known += size
    sources_by_row[step.rows] = prompt  # for the next pass to carry
    slots = [row * step.capacity + np.arange(len(sources)) for row, sources in sources_by_row.items()]
    started = [span.row for span in step.spans if span.row is not None]
    return _Writing(
        carried,
        step.on_device(np.concatenate(list(sources_by_row.values()))),
        step.on_device(np.concatenate(slots)),
        slice(started[0], started[-1] + 1) if started else slice(0),
    )


def _decoding_slots(step: Decoding) -> Tensor:
    """Return the slot of each of the pass's tokens, [rows]."""
    return step.on_device(np.arange(len(step.positions)) * step.capacity + np.array(step.positions))


def _prompt_reading(step: Prefill, window: int | None) -> _Reading:
    starts = np.array([span.start for span in step.spans])
    return _reading(step, np.array(_span_rows(step)), starts, tuple(step.sizes), window)


def _decoding_reading(step: Decoding, window: int | None) -> _Reading:
    rows = len(step.positions)
    return _reading(step, np.arange(rows), np.array(step.positions), (1,) * rows, window)


def _reading(
    step: StatePass, rows: np.ndarray, starts: np.ndarray, sizes: tuple[int, ...], window: int | None
) -> _Reading:
    """Work out flash's arguments for sequences in `rows`, whose `sizes` queries begin at `starts`."""
    # Keys that no query sees are left out. So decoding needs no window, with which FlashAttention 2 would
    # read the keys once for each query head.
    first_keys = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
    key_counts = starts + sizes - first_keys
    key_offsets = np.append(rows * step.capacity + first_keys, (rows[-1] + 1) * step.capacity)
    most_keys = int(key_counts.max())
    return _Reading(
        step.once(_query_offsets, sizes),
        step.on_device(key_offsets, torch.int32),
        max(sizes),
        most_keys,
        step.on_device(key_counts, torch.int32),
        window if window and window < most_keys else None,
    )


def _query_offsets(step: StatePass, sizes: tuple[int, ...]) -> Tensor:
    return step.on_device(np.cumsum([0, *sizes]), torch.int32)


def _attend(q: Tensor, by_slot: Tensor, reading: _Reading) -> Tensor:
    """Call flash on `q`, [tokens, heads, head_dim], and the cache, [slots, 2, kv_heads, head_dim]."""
    return torch.ops.aten._flash_attention_forward.default(
        q.contiguous(),
        *by_slot.unbind(1),
        reading.query_offsets,
        reading.key_offsets,
        reading.most_queries,
        reading.most_keys,
        dropout_p=0.0,
        is_causal=True,  # aligned to the last key
        return_debug_mask=False,
        seqused_k=reading.key_counts,
        **flash_window(reading.window),
    )[0]
