"""The keys and values of a batch of sequences that are being generated."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.model.args import ModelArgs
from torchft.model.attention import Attend, attend_to_history, sdpa_without_cudnn
from torchft.model.batch import MicroBatch, make_batch, trace_paths

GROWTH = 128  # positions that a row gains at a time


class Span(NamedTuple):
    """The positions of a prompt that one forward pass computes."""

    start: int
    stop: int
    row: int | None  # where the prompt goes, if this span completes it


def bytes_per_token(args: ModelArgs, dtype: torch.dtype) -> int:
    return 2 * args.n_layers * args.n_kv_heads * args.head_dim * dtype.itemsize


def cached_batch(tokens: list[int], positions: list[int], targets: np.ndarray) -> MicroBatch:
    """The input of a pass over a cache. The cache says which tokens attend to which, so no path does."""
    paths = trace_paths([1], [0])[0]
    columns = np.stack([targets, 0 * targets, 0 * targets])
    return make_batch(torch.tensor(tokens), torch.tensor(positions), paths, columns)


class KVCache:
    """A row for each sequence, and one more in which prompts are computed.

    That row still holds the prompt before, so a prefix that the two share is not computed again.
    """

    def __init__(self, args: ModelArgs, rows: int, longest: int, device: torch.device) -> None:
        self._args, self._rows, self._longest, self._device = args, rows, longest, device
        self._layers: dict[int, Tensor] = {}  # each is [keys and values, rows, kv_heads, capacity, head_dim]
        self.capacity = 0

    def reserve(self, length: int) -> None:
        """Make room for this many positions. Each layer grows at its next use."""
        if length > self.capacity:
            self.capacity = min(length + GROWTH, self._longest)

    def move(self, source: int, row: int) -> None:
        """Put the sequence of the row `source` in `row`."""
        for layer in self._layers.values():
            layer[:, row] = layer[:, source]

    def for_prompts(self, spans: Sequence[Span]) -> list[Attend]:
        """Each block's attention, for the tokens of `spans` end to end.

        Only the last span may be without a row. The rows of the others follow each other.
        """
        return [partial(self._prefill, spans, index) for index in range(self._args.n_layers)]

    def for_decoding(self, positions: Sequence[int]) -> list[Attend]:
        """Each block's attention, for one token of each of the first rows."""
        at, length = self._on_device(np.array(positions)), max(positions) + 1
        rows = torch.arange(len(positions), device=self._device)
        distances = at[:, None, None, None] - torch.arange(length, device=self._device)
        windows = [self._args.window(index) for index in range(self._args.n_layers)]
        seen = {window: (distances >= 0) & (distances < (window or length)) for window in set(windows)}
        return [partial(self._decode, rows, at, seen[window], i) for i, window in enumerate(windows)]

    def _on_device(self, numbers: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(numbers, dtype=dtype).to(self._device, non_blocking=True)

    def _prefill(self, spans: Sequence[Span], index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layer, sizes, outputs = self._layer(index, k), [span.stop - span.start for span in spans], []
        prompt, new = layer[:, -1], torch.stack([k, v]).transpose(1, 2)
        for (start, stop, row), queries, own in zip(spans, q.split(sizes), new.split(sizes, 2), strict=True):
            prompt[:, :, start:stop] = own
            keys, values = prompt[:, :, :stop].transpose(1, 2)
            outputs.append(attend_to_history(queries, keys, values, self._args.window(index)))
            if row is not None:
                layer[:, row, :, :stop] = prompt[:, :, :stop]
                layer[:, row, :, stop:] = 0  # a mask would not hide an earlier sequence's NaN
        return torch.cat(outputs)

    def _decode(
        self, rows: Tensor, positions: Tensor, seen: Tensor, index: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        layer = self._layer(index, k)
        layer[:, rows, :, positions] = torch.stack([k, v], 1)
        keys, values = layer[:, : len(rows), :, : seen.shape[-1]]
        # The heads that share a key head stand in for a sequence of queries, so that keys are read once.
        grouped = q.unflatten(1, (keys.shape[1], -1))
        if not (q.is_cpu and q.dtype == torch.float32):
            return sdpa_without_cudnn(grouped, keys, values, seen).flatten(1, 2)
        scores = (grouped * q.shape[-1] ** -0.5) @ keys.mT
        return _weighted_sums(scores.masked_fill_(~seen, -torch.inf).softmax(-1), layer[1]).flatten(1, 2)

    def _layer(self, index: int, k: Tensor) -> Tensor:
        if index not in self._layers:
            self._layers[index] = k.new_zeros(2, self._rows + 1, k.shape[1], self.capacity, k.shape[2])
        elif missing := self.capacity - self._layers[index].shape[3]:
            self._layers[index] = F.pad(self._layers[index], (0, 0, 0, missing))
        return self._layers[index]


def _weighted_sums(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values`, over as many rows and positions as `weights` has.

    A CPU's matmul is slow on so many thin matrices, and `embedding_bag` is made for such sums.
    """
    rows, heads, _, length = weights.shape
    starts = torch.arange(rows * heads, dtype=torch.int32).view(rows, heads, 1, 1) * values.shape[2]
    index = (starts + torch.arange(length, dtype=torch.int32)).expand_as(weights).flatten(0, 2)
    sums = F.embedding_bag(index, values.flatten(0, 2), mode="sum", per_sample_weights=weights.flatten(0, 2))
    return sums.unflatten(0, weights.shape[:3])
