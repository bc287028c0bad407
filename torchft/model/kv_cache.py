"""Attention's state in generation, in plain PyTorch: the keys and values of every earlier token."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.model.attention import attend_to_history, sdpa_without_cudnn
from torchft.model.state import BoundState, Decoding, LayerState, Prefill, StatePass, StateSize


class KVCache(LayerState):
    """A `KVCache` holds one layer's keys and values: a row for each sequence, and a last one for prompts.

    Prompts are computed in that last row. It still holds the prompt before, so a prefix that the two share is
    not computed again. The operands are q, [tokens, heads, head_dim], and k and v, [tokens, kv_heads,
    head_dim]. A query sees the last `window` tokens, its own among them, or else all earlier ones.
    """

    can_rewind = True

    def __init__(self, heads: int, kv_heads: int, head_dim: int, window: int | None) -> None:
        self.mixed_shape = (heads, head_dim)
        self._kv_heads = kv_heads
        self._head_dim = head_dim
        self._window = window
        self._stored = torch.empty(0)  # see `_storage`

    def size(self, dtype: torch.dtype) -> StateSize:
        return StateSize(per_token=2 * self._kv_heads * self._head_dim * dtype.itemsize, per_sequence=0)

    def for_prompts(self, step: Prefill) -> BoundState:
        return partial(self._prefill, step)

    def for_decoding(self, step: Decoding) -> BoundState:
        rows, positions = step.once(_rows_and_positions)
        return partial(self._decode, step, rows, positions, step.once(_seen_positions, self._window))

    @classmethod
    def move(cls, states: Sequence[Self], source: int, row: int) -> None:
        for state in states:
            state._stored[:, row] = state._stored[:, source]

    def _prefill(self, step: Prefill, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend span by span in the row for prompts, and copy each completed prompt to its own row."""
        stored = self._storage(step, k)
        prompt = stored[:, -1]  # [2, kv_heads, capacity, head_dim]
        new = torch.stack([k, v]).transpose(1, 2)  # [2, kv_heads, tokens, head_dim]
        outputs = []
        for span, queries, own in zip(step.spans, q.split(step.sizes), new.split(step.sizes, 2), strict=True):
            prompt[:, :, span.start : span.stop] = own
            keys, values = prompt[:, :, : span.stop].transpose(1, 2)  # each [positions, kv_heads, head_dim]
            outputs.append(attend_to_history(queries, keys, values, self._window))
            if span.row is not None:
                stored[:, span.row, :, : span.stop] = prompt[:, :, : span.stop]
                stored[:, span.row, :, span.stop :] = 0  # a mask would not hide an earlier sequence's NaN
        return torch.cat(outputs)

    def _decode(
        self, step: Decoding, rows: Tensor, positions: Tensor, seen: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Store each row's new key and value, and attend to the positions that `seen` marks in that row."""
        stored = self._storage(step, k)
        stored[:, rows, :, positions] = torch.stack([k, v], 1)
        keys, values = stored[:, : len(rows), :, : seen.shape[-1]]  # each [rows, kv_heads, length, head_dim]
        # The heads that share a key head stand in for a sequence of queries, so that keys are read once.
        grouped = q.unflatten(1, (self._kv_heads, -1))  # [rows, kv_heads, heads of each, head_dim]
        if not (q.is_cpu and q.dtype == torch.float32):
            return sdpa_without_cudnn(grouped, keys, values, seen).flatten(1, 2)
        scores = (grouped * self._head_dim**-0.5) @ keys.mT  # [rows, kv_heads, heads of each, length]
        return _weighted_sums(scores.masked_fill_(~seen, -torch.inf).softmax(-1), stored[1]).flatten(1, 2)

    def _storage(self, step: StatePass, k: Tensor) -> Tensor:
        """Return the cache, [keys and values, rows + 1, kv_heads, capacity, head_dim], grown for `step`."""
        if not self._stored.numel():
            self._stored = k.new_zeros(2, step.rows + 1, self._kv_heads, step.capacity, self._head_dim)
        elif missing := step.capacity - self._stored.shape[3]:
            self._stored = F.pad(self._stored, (0, 0, 0, missing))
        return self._stored


def _rows_and_positions(step: Decoding) -> tuple[Tensor, Tensor]:
    """Return the row and the position of each of a pass's tokens, on its device: each [rows]."""
    return torch.arange(len(step.positions), device=step.device), step.on_device(np.array(step.positions))


def _seen_positions(step: Decoding, window: int | None) -> Tensor:
    """Return a mask, [rows, 1, 1, the longest row's length], of the positions that each row's query sees."""
    _, positions = step.once(_rows_and_positions)
    length = max(step.positions) + 1
    distances = positions[:, None, None, None] - torch.arange(length, device=step.device)
    return (distances >= 0) & (distances < (window or length))


def _weighted_sums(weights: Tensor, values: Tensor) -> Tensor:
    """Compute `weights @ values`, over as many rows and positions as `weights` has.

    `weights` is [rows, kv_heads, queries, length], and `values` [all rows, kv_heads, capacity, head_dim]. A
    CPU's matmul is slow on so many thin matrices, and `embedding_bag` is made for such sums.
    """
    rows, heads, _, length = weights.shape
    starts = torch.arange(rows * heads, dtype=torch.int32).view(rows, heads, 1, 1) * values.shape[2]
    index = (starts + torch.arange(length, dtype=torch.int32)).expand_as(weights).flatten(0, 2)
    sums = F.embedding_bag(index, values.flatten(0, 2), mode="sum", per_sample_weights=weights.flatten(0, 2))
    return sums.unflatten(0, weights.shape[:3])
