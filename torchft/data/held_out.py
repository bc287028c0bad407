"""Keeps held-out examples out of training. Two examples are copies if they have the same tokens."""

import numpy as np

from torchft.data.cache import TokenCache
from torchft.data.order import permutation

# Example ids as ranges [start, end), which is short where a whole file is among them.
Ranges = list[tuple[int, int]]


def example_hashes(cache: TokenCache) -> np.ndarray:
    """A number for each example, which its copies share."""
    if cache.width == 1:
        return cache.hashes
    chosen, rejected = cache.hashes.astype(np.uint64).reshape(-1, 2).T
    return chosen + 3 * rejected  # their order counts


def draw_held_out(candidates: np.ndarray, records: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A share of the ascending ids in `candidates`, at least one. `records` numbers each one's record.

    The pieces of a text are drawn together, unless that text alone is more than the share.
    """
    count = max(1, round(len(candidates) * fraction))
    _, record_of, sizes = np.unique(records, return_inverse=True, return_counts=True)
    starts_group = (np.diff(records, prepend=-1) != 0) | (sizes[record_of] > count)
    groups = np.cumsum(starts_group) - 1
    order = permutation(int(groups[-1]) + 1, seed, "eval split")
    totals = np.cumsum(np.bincount(groups)[order])
    return candidates[np.isin(groups, order[: np.abs(totals - count).argmin() + 1])]


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """The id of each example that is no copy of an earlier one."""
    return np.sort(np.unique(hashes, return_index=True)[1])


def as_ranges(ids: np.ndarray) -> Ranges:
    """Ascending ids as ranges."""
    runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def as_ids(ranges: Ranges) -> np.ndarray:
    return np.array([id_ for start, end in ranges for id_ in range(start, end)], np.int64)
