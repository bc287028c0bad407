"""The states of all of a model's layers, for a batch of sequences, and how many sequences fit in memory."""

from bisect import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import numpy as np
import torch

from torchft.generation.prefixes import MOST_FORKS
from torchft.model.pages import PagePool, PageTable
from torchft.model.state import BoundState, Decoding, Prefill, Span, StateSize
from torchft.model.transformer import Llama

PAGE_SIZE = 64  # tokens
AHEAD = 256  # tokens of a reply that get their pages at a time, so that these lie side by side

# The states of fixed size that are kept beside the rows': one at each fork, and one of an unfinished prompt.
_SPARE_STATES = MOST_FORKS + 1
_MOST_ROWS = 2**12  # at which a budget stops counting. It is far more than ever run at a time

Window = int | None  # how many tokens a layer sees, or None for all


class Demand(NamedTuple):
    """A `Demand` is what some sequences may come to need of a cache."""

    own_tokens: Sequence[int]  # the most that each may have apart from a shared prefix, in their order
    rows: int  # how many of them should have a state at a time
    longest: int  # the most tokens that one may have, with that prefix

    @classmethod
    def of_groups(cls, rows: int, length: int, prompt: int, per_prompt: int) -> Self:
        """Describe `rows` sequences of `length` tokens, of which each `per_prompt` share their `prompt`."""
        # Each sequence computes the prompt's last token itself, but its reply's last is never stored.
        return cls(np.where(np.arange(rows) % per_prompt, length - prompt, length).tolist(), rows, length)

    def pages(self, window: Window) -> int:
        """Count the pages for any `rows` sequences in a row, and for the last prompt, which is kept whole."""
        pages = np.ceil(np.array(self.own_tokens) / PAGE_SIZE).astype(np.int64)
        totals = np.append(0, pages.cumsum())
        most = int((totals[self.rows :] - totals[: len(totals) - self.rows]).max())
        if window:  # which may start and end inside a page
            most = min(most, self.rows * (ceil((window + _ahead(window)) / PAGE_SIZE) + 1))
        return most + ceil(self.longest / PAGE_SIZE)


@dataclass(frozen=True)
class CacheBudget:
    """A `CacheBudget` says how large a model's cache may be."""

    token_bytes: Mapping[Window, int]  # of one token, in all the layers that have each window
    sequence_bytes: int  # of one sequence's states of fixed size, in all layers
    most_bytes: int = 0
    most_tokens: int | None = None  # eval.cache_tokens, which takes the place of `most_bytes`

    @classmethod
    def of(
        cls, llama: Llama, dtype: torch.dtype, most_bytes: int = 0, most_tokens: int | None = None
    ) -> Self:
        """Make the budget of a model that computes in `dtype`. The model may be on the meta device."""
        token_bytes = Counter[Window]()
        sequence_bytes = 0
        for state in llama.execution.new_states(llama.blocks):
            size = state.size(dtype)
            token_bytes[state.window] += size.per_token
            sequence_bytes += size.per_sequence
        return cls(+token_bytes, sequence_bytes, most_bytes, most_tokens)  # without the windows that have 0

    @property
    def size(self) -> StateSize:
        """The size of all layers' states together."""
        return StateSize(sum(self.token_bytes.values()), self.sequence_bytes)

    def bytes_for(self, rows: int, length: int, prompt: int = 0, per_prompt: int = 1) -> int:
        """Count the bytes of a cache for the sequences that `Demand.of_groups` describes."""
        return self._page_bytes(Demand.of_groups(rows, length, prompt, per_prompt)) + self._state_bytes(rows)

    def rows(self, length: int, prompt: int = 0, per_prompt: int = 1) -> int:
        """Return how many sequences fit, of the kind that `Demand.of_groups` describes. It may be 0."""

        def overflows(rows: int) -> bool:
            if self.most_tokens is None:
                return self.bytes_for(rows, length, prompt, per_prompt) > self.most_bytes
            return (
                Demand.of_groups(rows, length, prompt, per_prompt).pages(None) * PAGE_SIZE > self.most_tokens
            )

        too_many = 1
        while too_many < _MOST_ROWS and not overflows(too_many):
            too_many *= 2
        return bisect(range(1, too_many), False, key=overflows)

    def divide(self, demand: Demand) -> tuple[int, dict[Window, PagePool]]:
        """Divide the budget in proportion to `demand`. Returns the number of rows, and each window's pool."""
        page_bytes = self._page_bytes(demand)
        if self.most_tokens is None:
            wanted_bytes = page_bytes + demand.rows * self.sequence_bytes
            share = (self.most_bytes - self._state_bytes(0)) / max(wanted_bytes, 1)
        else:
            share = self.most_tokens / (demand.pages(None) * PAGE_SIZE)
        rows = demand.rows
        if self.sequence_bytes:  # or else a row costs nothing
            rows = max(min(int(rows * share), rows), 1)
            if page_bytes and self.most_tokens is None:
                share = (self.most_bytes - self._state_bytes(rows)) / page_bytes
        pools = {}
        for window in self.token_bytes:
            wanted = demand.pages(window)
            limit = max(int(wanted * share + 1e-6), 0)  # which must not lose a page to rounding
            pools[window] = PagePool(PAGE_SIZE, window, min(wanted, limit), limit)
        return rows, pools

    def _page_bytes(self, demand: Demand) -> int:
        return sum(demand.pages(window) * PAGE_SIZE * size for window, size in self.token_bytes.items())

    def _state_bytes(self, rows: int) -> int:
        return (rows + _SPARE_STATES) * self.sequence_bytes


@dataclass(eq=False)
class Holding:
    """A `Holding` is one sequence's part of a cache: its pages in each pool, and its row."""

    tables: list[PageTable]
    length: int = 0  # how many tokens it holds
    row: int | None = None  # of the recurrent states. It has none until the sequence is admitted

    @property
    def is_full(self) -> bool:
        """Whether the next token needs another page."""
        return not all(table.room for table in self.tables)

    def has_prefix(self, length: int) -> bool:
        """Return whether the pages still have all that the token after the first `length` needs."""
        return all(table.has_prefix(length) for table in self.tables)

    def prefix(self, length: int) -> "Holding":
        """Return a holding of the first `length` tokens, which shares this one's pages and has no row."""
        return Holding([table.prefix(length) for table in self.tables], length)

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        if length < self.length:
            whole = self.tables
            self.tables = self.prefix(length).tables
            self.length = length
            for table in whole:
                table.release()

    def extend(self, tokens: int) -> None:
        self.length += tokens
        for table in self.tables:
            table.extend(tokens)

    def slide(self) -> None:
        """Give back the pages that have left their layers' windows."""
        for table in self.tables:
            table.slide()


class Cache:
    """A `Cache` holds each layer's state, and gives sequences their room in it.

    Its pools start at the size that `demand` may come to, within `budget`. They grow if later turns need
    more, and past the budget only if a caller reserves what `has_room` denied.
    """

    def __init__(self, llama: Llama, budget: CacheBudget, demand: Demand, device: torch.device) -> None:
        self._states = llama.execution.new_states(llama.blocks)
        self._device = device
        self._row_count, self._pools = budget.divide(demand)
        self._free_rows = list(reversed(range(self._row_count)))

    @property
    def can_rewind(self) -> bool:
        """Whether a sequence may go on from any prefix that it has pages for, and not only from a fork."""
        return all(state.can_rewind for state in self._states)

    def empty_holding(self) -> Holding:
        return Holding([PageTable(pool) for pool in self._pools.values()])

    def has_room(self, holding: Holding, known: int, to_come: int) -> bool:
        """Return whether `reserve` would stay within the budget."""
        if holding.row is None and not self._free_rows:
            return False
        return all(
            table.pool.has_room(table.pages_lacking(_to_reserve(table, known, to_come)))
            for table in holding.tables
        )

    def reserve(self, holding: Holding, known: int, to_come: int) -> None:
        """Give a holding a row, and room for `known` more tokens and the first of those that may follow."""
        if holding.row is None:
            holding.row = self._free_rows.pop()
        for table in holding.tables:
            table.reserve(_to_reserve(table, known, to_come))

    def release(self, holding: Holding) -> None:
        """Take back a holding's row and pages."""
        if holding.row is not None:
            self._free_rows.append(holding.row)
        for table in holding.tables:
            table.release()

    def for_prompts(self, spans: Sequence[Span], holdings: Sequence[Holding]) -> list[BoundState]:
        """Return each layer's state for one pass over `spans`, by which `holdings` have been extended."""
        step = Prefill(self._row_count, self._tables(holdings), self._device, spans)
        return [state.for_prompts(step) for state in self._states]

    def for_decoding(self, holdings: Sequence[Holding]) -> list[BoundState]:
        """Return each layer's state for one pass over the last token of each of `holdings`."""
        rows = [holding.row for holding in holdings if holding.row is not None]
        step = Decoding(self._row_count, self._tables(holdings), self._device, rows)
        return [state.for_decoding(step) for state in self._states]

    def _tables(self, holdings: Sequence[Holding]) -> dict[Window, list[PageTable]]:
        return {window: [each.tables[index] for each in holdings] for index, window in enumerate(self._pools)}


def _ahead(window: Window) -> int:
    """Return how many tokens of a reply get their pages at a time. That is only a small part of a window."""
    return min(AHEAD, ceil(window / 4)) if window else AHEAD


def _to_reserve(table: PageTable, known: int, to_come: int) -> int:
    """Count the tokens that a table should have room for. While the `known` ones fit, it needs no more."""
    return known if known <= table.room else known + min(to_come, _ahead(table.pool.window) - 1)
