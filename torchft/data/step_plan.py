"""Splitting a step's examples into micro-batches, in the same way on every rank.

Two splits are tried. Cutting the lexicographic order into stretches keeps common prefixes together;
dealing the largest examples out first balances better. The one with the shorter estimated time is taken.
"""

import heapq
import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from torchft.data.examples import SequenceIndex

# A micro-batch's sequences, counted without sharing, come to at most this many budgets. That bounds the
# keys and values that attention gathers, and the targets.
UNSHARED_BUDGETS = 8
# The length at which attention costs a sequence as much as everything else does, for models of 3 to 8B.
_ATTENTION_LENGTH = 32_768
_BISECTIONS = 8  # which balance micro-batches to 0.4% of the costliest

_Split = list[tuple[float, list[int]]]  # each micro-batch's cost and members


def _cost(length: np.ndarray) -> np.ndarray:
    """Estimate the time that sequences of these lengths take, in tokens, with attention's square."""
    return length + length.astype(np.float64) ** 2 / _ATTENTION_LENGTH


@dataclass(frozen=True)
class _Examples:
    """`_Examples` has an entry for each of a step's examples, in the order of their first sequences."""

    position: np.ndarray  # of the example in the step
    nodes: np.ndarray  # the tokens that are computed when the example runs alone
    cost: np.ndarray  # when it runs alone
    length: np.ndarray  # of all its sequences
    shared: np.ndarray  # nodes that it surely has in common with the entry before


def _prefixes(shared: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the length of the common prefix of the sequences before[i] and after[i], for each i.

    The sequences are sorted, and `shared` has each one's common prefix with the one before. Two sequences
    share what all the neighbours between them share: min(shared[before[i] + 1 : after[i] + 1]).
    """
    if not len(before):
        return np.zeros(0, np.int64)
    edges = np.stack([before + 1, after + 1], 1).ravel()
    # `reduceat` reduces between all consecutive edges, so every second result is of a gap between two pairs.
    return np.minimum.reduceat(np.append(shared, 0), edges)[::2]


def _summarize(index: SequenceIndex, share: bool) -> _Examples:
    """Sum an index of sequences into one entry for each example. Without `share`, no prefix is common.

    The entries are what splitting a step into micro-batches needs: the tokens that an example computes
    (`nodes`), its estimated time (`cost`), and its common prefix with the entry before.
    """
    example = index.example.astype(np.int64)
    length = index.length.astype(np.int64)
    shared = index.shared.astype(np.int64) if share else np.zeros_like(length)
    _, firsts = np.unique(example, return_index=True)  # each example's first sequence
    firsts.sort()
    position = example[firsts]

    # Find `within`: what each sequence shares with the one before it of the same example.
    grouped = np.argsort(example, kind="stable")
    siblings = example[grouped[1:]] == example[grouped[:-1]]
    before = grouped[:-1][siblings]
    after = grouped[1:][siblings]
    # In this order, the spans between pairs that `reduceat` also visits are short.
    by_entry = np.argsort(before)
    within = np.zeros_like(length)
    within[after[by_entry]] = _prefixes(shared, before[by_entry], after[by_entry])

    def total(values: np.ndarray) -> np.ndarray:
        """Sum a value of each sequence over each example's sequences."""
        return np.bincount(example, values)[position]

    return _Examples(
        position=position,
        nodes=total(length - within),
        cost=total(_cost(length) - _cost(within)),
        length=total(length),
        shared=np.append(0, _prefixes(shared, firsts[:-1], firsts[1:])),
    )


def _reach(alone: np.ndarray, added: np.ndarray, limit: float) -> np.ndarray:
    """For each entry i, find the end of the longest stretch of entries from i whose size is within `limit`.

    The size of the stretch i:stop is alone[i] + sum(added[i + 1 : stop]): its first entry counts in full, and
    each other by what it adds to the one before. A stretch has one entry even if that is over the limit. An
    entry is one of a step's sorted examples, and a stretch of them would make one micro-batch.
    """
    totals = np.cumsum(added)
    stops = np.searchsorted(totals, totals - alone + limit, side="right")
    return np.maximum(stops, np.arange(len(alone)) + 1)


def _cuts(reach: np.ndarray) -> list[int]:
    """Cut a step's sorted examples into micro-batches, greedily, and return the edges between them.

    `reach[i]` is where the longest micro-batch that starts at example i ends.
    """
    cuts = [0]
    stops = reach.tolist()
    while cuts[-1] < len(stops):
        cuts.append(stops[cuts[-1]])
    return cuts


def _split_in_order(examples: _Examples, ranks: int, budget: int) -> _Split:
    """Split the sorted examples into stretches, each a micro-batch that computes at most `budget` tokens.

    A round is one micro-batch on each rank. This takes the fewest rounds that fit, and then bisects for the
    lowest limit on a micro-batch's cost that needs no more. Empty micro-batches fill the last round. Sorted
    neighbours share prefixes, which count once among the computed tokens (`nodes`). Returns each
    micro-batch's estimated time (its cost), and its examples' positions in the step.
    """
    fits = np.minimum(
        _reach(examples.nodes, examples.nodes - examples.shared, budget),
        _reach(examples.length, examples.length, UNSHARED_BUDGETS * budget),
    )
    cuts = _cuts(fits)
    places = math.ceil((len(cuts) - 1) / ranks) * ranks  # the micro-batches of all rounds
    added = examples.cost - _cost(examples.shared)

    def costs(cuts: list[int]) -> np.ndarray:
        """Return each stretch's cost. Its first example has no neighbour to share a prefix with."""
        starts = np.array(cuts[:-1])
        return np.add.reduceat(added, starts) + _cost(examples.shared[starts])

    low = 0.0
    high = float(costs(cuts).max())
    for _ in range(_BISECTIONS):
        limit = (low + high) / 2
        trial = _cuts(np.minimum(fits, _reach(examples.cost, added, limit)))
        if len(trial) - 1 <= places:
            cuts = trial
            high = limit
        else:
            low = limit
    members = examples.position.tolist()
    split = [(cost, members[a:b]) for cost, (a, b) in zip(costs(cuts).tolist(), pairwise(cuts), strict=True)]
    return split + [(0.0, []) for _ in range(places - len(split))]


def _split_by_cost(examples: _Examples, places: int, budget: int) -> _Split | None:
    """Deal the examples, costliest first, each to the cheapest so far of `places` micro-batches.

    Returns None if a micro-batch outgrows `budget`. Only the prefix that all examples have counts as shared.
    A cost is an estimated time, `nodes` are the tokens computed, and `length` the tokens without sharing.
    Each micro-batch is returned as its cost and its examples' positions in the step.
    """
    common = examples.shared[1:].min(keepdims=True) if len(examples.shared) > 1 else np.zeros(1)
    common_nodes = float(common[0])
    common_cost = float(_cost(common)[0])
    columns = (examples.position, examples.cost, examples.nodes, examples.length)
    order = np.argsort(-examples.cost, kind="stable")
    members: list[list[int]] = [[] for _ in range(places)]
    heap = [(0.0, place, 0.0, 0.0) for place in range(places)]  # cost, place, nodes and length
    for position, cost, nodes, length in zip(*(column[order].tolist() for column in columns), strict=True):
        held_cost, place, held_nodes, held_length = heap[0]
        if members[place]:
            cost += held_cost - common_cost
            nodes += held_nodes - common_nodes
            length += held_length
            if nodes > budget or length > UNSHARED_BUDGETS * budget:
                return None
        members[place].append(position)
        heapq.heapreplace(heap, (cost, place, nodes, length))
    return [(cost, members[place]) for cost, place, _, _ in heap]


def _duration(split: _Split, ranks: int) -> float:
    """Estimate a step's time. Ranks wait for each other, so a round lasts as its costliest micro-batch."""
    return sum(sorted((cost for cost, _ in split), reverse=True)[::ranks])


def plan_step(index: SequenceIndex, ranks: int, budget: int, share: bool) -> list[list[list[int]]]:
    """Split a step's examples into micro-batches, and return each rank's. All ranks get equally many.

    A micro-batch is a list of positions of examples in the step, and an empty one is padding.
    It computes at most `budget` tokens, unless it is one example that is longer.
    """
    examples = _summarize(index, share)
    split = _split_in_order(examples, ranks, budget)
    dealt = _split_by_cost(examples, len(split), budget)
    if dealt and _duration(dealt, ranks) < _duration(split, ranks):
        split = dealt
    # Micro-batches of like cost share a round. Turning back at each round evens out the ranks' totals.
    split.sort(key=lambda micro_batch: -micro_batch[0])
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    for number, (_, members) in enumerate(split):
        round_, place = divmod(number, ranks)
        rank = ranks - 1 - place if round_ % 2 else place
        by_rank[rank].append(sorted(members))
    return by_rank
