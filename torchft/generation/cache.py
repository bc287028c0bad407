"""The states of all of a model's layers, for a batch of sequences, and how many sequences fit in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from torchft.generation.prefixes import MOST_FORKS
from torchft.model.state import BoundState, Decoding, LayerState, Prefill, Span, StateSize
from torchft.model.transformer import Llama

GROWTH = 128  # positions that a row gains at a time

# The states of fixed size that are kept beside the rows': one at each fork, and one of an unfinished prompt.
_SPARE_STATES = MOST_FORKS + 1


class Cache:
    """A `Cache` holds each layer's state, for `rows` sequences of up to `longest` tokens."""

    def __init__(self, llama: Llama, rows: int, longest: int, device: torch.device) -> None:
        self._states = llama.execution.new_states(llama.blocks)
        self._rows = rows
        self._longest = longest
        self._device = device
        self._capacity = 0
        self._states_by_class: dict[type[LayerState], list[LayerState]] = defaultdict(list)
        for state in self._states:
            self._states_by_class[type(state)].append(state)

    @property
    def can_rewind(self) -> bool:
        """Whether a prompt may start from any prefix of the one before, and not only from a fork."""
        return all(state.can_rewind for state in self._states)

    def reserve(self, length: int) -> None:
        """Make room for this many positions in each row. Each layer grows at its next use."""
        if length > self._capacity:
            self._capacity = min(length + GROWTH, self._longest)

    def move(self, source: int, row: int) -> None:
        """Put the sequence of the row `source` in `row`."""
        for kind, states in self._states_by_class.items():
            kind.move(states, source, row)

    def for_prompts(self, spans: Sequence[Span]) -> list[BoundState]:
        """Return each layer's state for one pass over the tokens of `spans`, end to end."""
        step = Prefill(self._rows, self._capacity, self._device, spans)
        return [state.for_prompts(step) for state in self._states]

    def for_decoding(self, positions: Sequence[int]) -> list[BoundState]:
        """Return each layer's state for one pass over a token of each of the first rows, at `positions`."""
        step = Decoding(self._rows, self._capacity, self._device, positions)
        return [state.for_decoding(step) for state in self._states]


@dataclass(frozen=True)
class CacheBudget:
    """A `CacheBudget` says how many rows a model's cache may have, given how long they are."""

    size: StateSize  # of all layers together
    most_bytes: int = 0
    most_tokens: int | None = None  # eval.cache_tokens, which takes the place of `most_bytes`

    @classmethod
    def of(
        cls, llama: Llama, dtype: torch.dtype, most_bytes: int = 0, most_tokens: int | None = None
    ) -> Self:
        """Make the budget of a model that computes in `dtype`. The model may be on the meta device."""
        sizes = [state.size(dtype) for state in llama.execution.new_states(llama.blocks)]
        total = StateSize(sum(size.per_token for size in sizes), sum(size.per_sequence for size in sizes))
        return cls(total, most_bytes, most_tokens)

    def bytes_for(self, rows: int, length: int) -> int:
        """Count the bytes of a cache for `rows` sequences of `length` tokens, with its room for prompts."""
        return (rows + 1) * length * self.size.per_token + (rows + _SPARE_STATES) * self.size.per_sequence

    def rows(self, length: int) -> int:
        """Return how many sequences of `length` tokens fit, beside the room for prompts. It may be 0."""
        if self.most_tokens is not None:
            return max(self.most_tokens // length - 1, 0)
        row_bytes = length * self.size.per_token + self.size.per_sequence
        return max((self.most_bytes - self.bytes_for(0, length)) // row_bytes, 0)
