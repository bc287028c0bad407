"""A KV cache that FlashAttention reads in place: one variable-length call for each block and pass."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.kernels.attention import flash_window
from torchft.model.attention import Attend
from torchft.model.kv_cache import KVCache, Span


class _Reading(NamedTuple):
    """The arguments that tell flash which slots each sequence's queries attend to."""

    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    key_counts: Tensor  # without these, a sequence's keys would run on to the next one's offset
    window: int | None


class _Writing(NamedTuple):
    """How a pass over prompts fills its rows."""

    carried: int  # how many positions it takes from the prompt before
    sources: Tensor  # among those positions, followed by the pass's tokens
    slots: Tensor  # where each source goes
    rows: slice  # that get a new sequence, apart from the last


class FlashCache(KVCache):
    """Each layer is [rows + 1, capacity, keys and values, kv_heads, head_dim].

    A slot is a position of a row, numbered through all the rows.
    """

    def move(self, source: int, row: int) -> None:
        layers = self._layers.values()
        torch._foreach_copy_([layer[row] for layer in layers], [layer[source] for layer in layers])

    def for_prompts(self, spans: Sequence[Span]) -> list[Attend]:
        # Each span's prompt is a prefix of the one before, and then tokens of its own.
        carried = count = spans[0].start
        source, sources = np.arange(carried), {}
        for start, stop, row in spans:
            source = np.concatenate([source[:start], np.arange(count, count + stop - start)])
            sources[self._rows if row is None else row] = source
            count += stop - start
        rows = list(sources)
        sources[self._rows] = source  # for the next pass to carry
        slots = [row * self.capacity + np.arange(len(source)) for row, source in sources.items()]
        started = [span.row for span in spans if span.row is not None]
        writing = _Writing(
            carried,
            self._on_device(np.concatenate(list(sources.values()))),
            self._on_device(np.concatenate(slots)),
            slice(started[0], started[-1] + 1) if started else slice(0),
        )
        starts, stops = np.array([span[:2] for span in spans]).T
        readings = self._readings(np.array(rows), starts, stops)
        return [partial(self._start, writing, reading, index) for index, reading in enumerate(readings)]

    def for_decoding(self, positions: Sequence[int]) -> list[Attend]:
        rows, starts = np.arange(len(positions)), np.array(positions)
        slots, readings = (
            self._on_device(rows * self.capacity + starts),
            self._readings(rows, starts, starts + 1),
        )
        return [partial(self._extend, slots, reading, index) for index, reading in enumerate(readings)]

    def _readings(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[_Reading]:
        """For each block, where the queries are the positions from `starts` to `stops` of `rows`."""
        query_offsets = self._on_device(np.append(0, np.cumsum(stops - starts)), torch.int32)
        most_queries = int((stops - starts).max())

        def reading(window: int | None) -> _Reading:
            # Keys that no query sees are left out. So decoding needs no window, with which FlashAttention 2
            # would read the keys once for each query head.
            firsts = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
            offsets = np.append(rows * self.capacity + firsts, (rows[-1] + 1) * self.capacity)
            most_keys = int((stops - firsts).max())
            return _Reading(
                query_offsets,
                self._on_device(offsets, torch.int32),
                most_queries,
                most_keys,
                self._on_device(stops - firsts, torch.int32),
                window if window and window < most_keys else None,
            )

        windows = [self._args.window(index) for index in range(self._args.n_layers)]
        by_window = {window: reading(window) for window in set(windows)}
        return [by_window[window] for window in windows]

    def _start(
        self, writing: _Writing, reading: _Reading, index: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        layer = self._layer(index, k)
        known = torch.cat([layer[-1, : writing.carried], torch.stack([k, v], 1)])
        # FlashAttention 3 and 4 read whole tiles, and a mask would not hide an earlier sequence's NaN.
        layer[writing.rows].zero_()
        layer[-1].zero_()
        layer.flatten(0, 1).index_copy_(0, writing.slots, known.index_select(0, writing.sources))
        return _attend(q, layer.flatten(0, 1), reading)

    def _extend(
        self, slots: Tensor, reading: _Reading, index: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        by_slot = self._layer(index, k).flatten(0, 1)
        by_slot.index_copy_(0, slots, torch.stack([k, v], 1))
        return _attend(q, by_slot, reading)

    def _layer(self, index: int, k: Tensor) -> Tensor:
        if index not in self._layers:
            self._layers[index] = k.new_zeros(self._rows + 1, self.capacity, 2, *k.shape[1:])
        elif missing := self.capacity - self._layers[index].shape[1]:
            self._layers[index] = F.pad(self._layers[index], (0, 0, 0, 0, 0, 0, 0, missing))
        return self._layers[index]


def _attend(q: Tensor, by_slot: Tensor, reading: _Reading) -> Tensor:
    """`by_slot` is [slots, keys and values, kv_heads, head_dim]."""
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
