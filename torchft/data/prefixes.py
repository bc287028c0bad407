"""The sequences' lexicographic order and common prefixes, found once so that planning reads no tokens."""

import heapq
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

TOKEN = np.dtype(">u4")  # big-endian, so that sequences sort as their bytes do
_RUN_TOKENS = 2**21  # that are sorted in memory at a time


def sort_sequences(tokens: Path, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort the sequences of the file `tokens`, of which sequence i is the tokens starts[i]:starts[i + 1].

    Returns each sequence's rank in lexicographic order; and by rank, the length of a sequence's common prefix
    with the one ranked before it.
    Short runs are sorted and then merged, so that memory never holds the tokens of all.
    """
    count = len(starts) - 1
    rank = np.empty(count, np.uint32)
    shared = np.empty(count, np.uint32)
    run_starts = np.searchsorted(starts, range(0, int(starts[-1]), _RUN_TOKENS))
    edges = np.unique([*run_starts, count]).tolist()
    offsets = starts.data  # a memoryview gives Python's ints, faster than NumPy gives its own
    with tokens.open("rb") as file:

        def read(index: int) -> bytes:
            start = offsets[index] * TOKEN.itemsize
            end = offsets[index + 1] * TOKEN.itemsize
            return os.pread(file.fileno(), end - start, start)

        def in_order(run: np.ndarray) -> Iterator[tuple[bytes, int]]:
            return ((read(index), index) for index in run.data)

        runs = [np.array(sorted(range(a, b), key=read), np.uint32) for a, b in itertools.pairwise(edges)]
        previous = b""
        for position, (sequence, index) in enumerate(heapq.merge(*map(in_order, runs))):
            rank[index] = position
            shared[position] = common_tokens(previous, sequence)
            previous = sequence
    return rank, shared


def shared_with_previous(ranks: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Return the length of each of some sequences' common prefix with the one before it among them.

    `ranks`, which ascend, and `lengths` are those sequences'. `shared` is `sort_sequences`', for all.
    """
    result = np.zeros(len(ranks), np.int64)
    if len(ranks) > 1:
        result[1:] = lengths[1:]  # right for a sequence that is asked for again
        new = np.flatnonzero(np.diff(ranks)) + 1
        # Two sequences share what all the neighbours between them share.
        result[new] = np.minimum.reduceat(shared[: ranks[-1] + 1], ranks[new - 1] + 1)
    return result


def common_tokens(first: bytes, second: bytes, dtype: np.dtype = TOKEN) -> int:
    """Return the length of the common prefix of two sequences, which are given as arrays' bytes."""
    size = min(len(first), len(second))
    # The highest bit that is set in the XOR is the first in which the two differ.
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - difference.bit_length()) // (8 * dtype.itemsize)
