"""Keeps held-out examples out of training. Two examples are copies if they have the same tokens."""

import numpy as np

from torchft.data.cache import TokenCache
from torchft.data.order import permutation

# Example ids as ranges [start, end), which is short where a whole file is among them.
Ranges = list[tuple[int, int]]


def example_hashes(cache: TokenCache, by_record: bool = False) -> np.ndarray:
    """Return a hash of each example's tokens, [examples], which its copies share.

    With `by_record`, prompts are copies only if their whole records are: an environment makes the task from
    the other columns, and all prompts may be the same.
    """
    if by_record:
        return np.add(cache.hashes, cache.record_checksums, dtype=np.uint64)
    if cache.width == 1:
        return cache.hashes
    factors = 2 * cache.places.astype(np.uint64) + 1  # so that the order of an example's sequences counts
    return np.add.reduceat(cache.hashes.astype(np.uint64) * factors, cache.example_starts[:-1])


def draw_held_out(candidates: np.ndarray, records: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Draw about `fraction` of the ascending example ids in `candidates`, and at least one.

    `records` has the number of each candidate's record. The pieces of a long text share one, and are drawn
    together as a group, unless that text alone is more than the share.
    """
    wanted = max(1, round(len(candidates) * fraction))
    _, record_of, sizes = np.unique(records, return_inverse=True, return_counts=True)
    starts_group = (np.diff(records, prepend=-1) != 0) | (sizes[record_of] > wanted)
    groups = np.cumsum(starts_group) - 1  # the group of each candidate
    order = permutation(int(groups[-1]) + 1, seed, "eval split")
    # Take groups in that order, as many as come closest to the wanted number of examples.
    totals = np.cumsum(np.bincount(groups)[order])
    taken = order[: np.abs(totals - wanted).argmin() + 1]
    return candidates[np.isin(groups, taken)]


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """Return, in ascending order, the id of each example that is no copy of an earlier one."""
    return np.sort(np.unique(hashes, return_index=True)[1])


def as_ranges(ids: np.ndarray) -> Ranges:
    """Return ascending ids as ranges: [1, 2, 3, 7] becomes [(1, 4), (7, 8)]."""
    runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def as_ids(ranges: Ranges) -> np.ndarray:
    """Return the ids in some ranges. This undoes `as_ranges`."""
    return np.array([id_ for start, end in ranges for id_ in range(start, end)], np.int64)
