"""The host's account of where a KV cache keeps each sequence's tokens. No tensor is touched here.

A cache is a pool of pages, and a page has a slot for each of `page_size` tokens. Slots are numbered through
all the pages. Sequences with a common prefix list the same pages for it, and each goes on in a new page, so
nothing is ever copied. With pages of 4, the sequences "a b c d e f g" and "a b c d e x y" are:

    page     0          1         2
    slots    a b c d    e f g .   x y . .
    tables   pages [0, 1] with the counts [4, 3], and pages [0, 1, 2] with the counts [4, 1, 2]
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

GROWTH = 1.5  # the factor by which a full pool grows, up to its limit


class PagePool:
    """A `PagePool` hands out the pages of all the layers that have one `window`, or that have none.

    It starts with `capacity` pages, and grows when they run out. `has_room` goes by `limit`, but `take` never
    fails, so that a caller can always make room for one sequence.
    """

    def __init__(self, page_size: int, window: int | None, capacity: int, limit: int) -> None:
        self.page_size = page_size
        self.window = window
        self._limit = limit
        self._users = np.zeros(capacity, np.int32)  # how many tables list each page

    @property
    def capacity(self) -> int:
        """The pages that each layer must have. It never falls."""
        return len(self._users)

    @property
    def used(self) -> int:
        return int(np.count_nonzero(self._users))

    def has_room(self, pages: int) -> bool:
        return not pages or self.used + pages <= max(self._limit, self.capacity)

    def take(self, pages: int) -> list[int]:
        """Take the first free pages. They are often neighbours, which a kernel can read in one go."""
        needed = self.used + pages
        if needed > self.capacity:
            capacity = max(needed, min(math.ceil(GROWTH * self.capacity), self._limit))
            self._users = np.pad(self._users, (0, capacity - self.capacity))
        taken = np.flatnonzero(self._users == 0)[:pages]
        self._users[taken] = 1
        return [int(page) for page in taken]

    def share(self, pages: np.ndarray) -> None:
        self._users[pages] += 1

    def give_back(self, pages: np.ndarray | list[int]) -> None:
        """Stop using `pages`. Each is free once its last user has."""
        self._users[pages] -= 1


class PageTable:
    """A `PageTable` lists the pages of one sequence in one pool, and how many tokens it has in each."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages = np.empty(0, np.int64)
        self.counts = np.empty(0, np.int64)
        self.first = 0  # the position of the first page's first token. Earlier ones have left the window
        self.length = 0  # of the sequence
        self._open_slots = 0  # at the end of the last page. Only the table that took a page writes in it
        self._spare_pages: deque[int] = deque()  # reserved, and still empty

    @property
    def room(self) -> int:
        """The tokens that the sequence can gain without another page from the pool."""
        return self._open_slots + len(self._spare_pages) * self.pool.page_size

    def _first_seen_from(self, position: int) -> int:
        """Return the first position that a query at `position` sees."""
        return max(position - self.pool.window + 1, 0) if self.pool.window else 0

    def pages_lacking(self, tokens: int) -> int:
        """Count the pages that `reserve(tokens)` would take."""
        return max(math.ceil((tokens - self.room) / self.pool.page_size), 0)

    def reserve(self, tokens: int) -> None:
        """Take the pages for `tokens` more tokens."""
        if lacking := self.pages_lacking(tokens):
            self._spare_pages += self.pool.take(lacking)

    def extend(self, tokens: int) -> None:
        """Give slots to the sequence's next `tokens`."""
        self.reserve(tokens)
        self.length += tokens
        while tokens:
            if not self._open_slots:
                self.pages = np.append(self.pages, self._spare_pages.popleft())
                self.counts = np.append(self.counts, 0)
                self._open_slots = self.pool.page_size
            added = min(tokens, self._open_slots)
            self.counts[-1] += added
            self._open_slots -= added
            tokens -= added

    def slide(self) -> None:
        """Give back the pages that the next token's window, and so every later one's, has left."""
        first_seen = self._first_seen_from(self.length)
        while self.first < first_seen and self.first + self.counts[0] <= first_seen:
            self.pool.give_back(self.pages[:1])
            self.first += int(self.counts[0])
            self.pages = self.pages[1:]
            self.counts = self.counts[1:]
        if not len(self.pages):
            self._open_slots = 0

    def has_prefix(self, length: int) -> bool:
        """Return whether the table still has all that a query at the position `length` sees."""
        return self.first <= self._first_seen_from(length)

    def prefix(self, length: int) -> Self:
        """Return a new table of the sequence's first `length` tokens, which shares this one's pages."""
        starts = self.first + np.cumsum(self.counts) - self.counts
        kept = starts < length
        table = type(self)(self.pool)
        table.pages = self.pages[kept]
        table.counts = np.minimum(self.counts, length - starts)[kept]
        table.first = self.first
        table.length = length
        self.pool.share(table.pages)
        return table

    def release(self) -> None:
        """Give back all pages. The table is of no use afterwards."""
        self.pool.give_back(self.pages)
        self.pool.give_back(list(self._spare_pages))


class Runs(NamedTuple):
    """`Runs` are stretches of slots, which in their order hold the tokens that some sequences' queries see.

    Each field is [runs]. The runs of a sequence follow each other.
    """

    starts: np.ndarray  # the first slot
    counts: np.ndarray
    sequences: np.ndarray  # the index of the sequence that reads the run

    @classmethod
    def of(cls, tables: Sequence[PageTable], queries: Sequence[int]) -> Self:
        """Make a run of each page of `tables`, whose last tokens are so many `queries`.

        Tokens that are outside the window of all those queries are left out.
        """
        pool = tables[0].pool
        sequences = np.repeat(np.arange(len(tables)), [len(table.pages) for table in tables])
        starts = np.concatenate([table.pages for table in tables]) * pool.page_size
        counts = np.concatenate([table.counts for table in tables])
        if not pool.window:
            return cls(starts, counts, sequences)
        sequence_ends = np.cumsum([table.length - table.first for table in tables])
        tokens_after = sequence_ends[sequences] - np.cumsum(counts)  # each run, in its sequence
        seen = np.minimum(np.array(queries)[sequences] + pool.window - 1 - tokens_after, counts)
        return cls(*np.stack([starts + counts - seen, seen, sequences])[:, seen > 0])

    @property
    def lengths(self) -> np.ndarray:
        """The number of slots that each sequence reads, [sequences]."""
        return np.bincount(self.sequences, self.counts).astype(np.int64)

    @property
    def slots(self) -> np.ndarray:
        """Every slot of every run, end to end."""
        slots_before = np.cumsum(self.counts) - self.counts
        return np.repeat(self.starts - slots_before, self.counts) + np.arange(self.counts.sum())

    @property
    def last_slots(self) -> np.ndarray:
        """The slot of each sequence's last token, [sequences]."""
        last_runs = np.cumsum(np.bincount(self.sequences)) - 1
        return self.starts[last_runs] + self.counts[last_runs] - 1

    def by_sequence(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lay out `values`, [runs], with a row for each sequence, padded by repeating the row's last value.

        Returns that and a mask of what is not padding, each [sequences, the most runs of any].
        """
        run_counts = np.bincount(self.sequences)[:, None]
        columns = np.arange(run_counts.max())
        first_runs = np.cumsum(run_counts, 0) - run_counts
        return values[first_runs + np.minimum(columns, run_counts - 1)], columns < run_counts

    def joined(self, longest: int | None = None) -> Self:
        """Join each sequence's neighbouring runs, but never across a slot that is a multiple of `longest`."""
        follows = (self.starts[1:] == (self.starts + self.counts)[:-1]) & (np.diff(self.sequences) == 0)
        if longest:
            follows &= self.starts[1:] % longest != 0
        firsts = np.flatnonzero(np.append(True, ~follows))
        return type(self)(self.starts[firsts], np.add.reduceat(self.counts, firsts), self.sequences[firsts])
