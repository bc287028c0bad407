"""Which nodes each node attends to: the only place where a micro-batch has structure."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchft.model.movable import Movable


class Run(NamedTuple):
    """Nodes start..stop lie on one branch, and nodes stop..end are all that descend from them."""

    start: int
    stop: int
    end: int
    position: int  # of the first node, in the sequences that pass through it


@dataclass(frozen=True)
class Paths(Movable):
    """A prefix tree in depth-first order. Each path adds nodes of its own to a prefix of the path before."""

    nodes: Tensor  # the nodes of every path, end to end
    bounds: Tensor  # int32: where each path begins in `nodes`, and where the last ends
    own_bounds: Tensor  # int32: each path's first node of its own, and the node count
    lengths: tuple[int, ...]
    own_lengths: tuple[int, ...]
    runs: tuple[Run, ...]  # the same tree cut at its forks, ancestors first

    @property
    def shares(self) -> bool:
        return self.lengths != self.own_lengths

    @property
    def pairs(self) -> int:
        """How many (query, key) pairs attention covers."""
        spans = zip(self.lengths, self.own_lengths, strict=True)
        return sum(own * (2 * length - own + 1) // 2 for length, own in spans)


def trace_paths(lengths: Sequence[int], shared: Sequence[int]) -> tuple[Paths, list[np.ndarray]]:
    """The tree of sequences that each share a prefix with the one before, and each sequence's nodes."""
    routes: list[np.ndarray] = []
    distinct: list[np.ndarray] = []
    own_lengths: list[int] = []
    route, count = np.empty(0, np.int64), 0
    for length, common in zip(lengths, shared, strict=True):
        own = length - common
        route = np.concatenate([route[:common], np.arange(count, count + own)])
        routes.append(route)
        count += own
        if own:
            distinct.append(route)
            own_lengths.append(own)
    path_lengths = tuple(map(len, distinct))
    paths = Paths(
        nodes=torch.from_numpy(np.concatenate(distinct)),
        bounds=torch.tensor([0, *accumulate(path_lengths)], dtype=torch.int32),
        own_bounds=torch.tensor([0, *accumulate(own_lengths)], dtype=torch.int32),
        lengths=path_lengths,
        own_lengths=tuple(own_lengths),
        runs=_cut_at_forks(path_lengths, own_lengths),
    )
    return paths, routes


def _cut_at_forks(lengths: Sequence[int], own_lengths: Sequence[int]) -> tuple[Run, ...]:
    runs: list[Run] = []
    branch: list[tuple[int, int, int]] = []  # the current path, as (start, stop, position)
    count = 0
    # The empty path at the end closes whatever is still open.
    for length, own in zip([*lengths, 0], [*own_lengths, 0], strict=True):
        fork = length - own
        while branch:
            start, stop, position = branch.pop()
            cut = start + max(fork - position, 0)
            if cut < stop:
                runs.append(Run(cut, stop, count, position + cut - start))
            if cut > start:
                branch.append((start, min(cut, stop), position))
                break
        branch.append((count, count + own, fork))
        count += own
    return tuple(sorted(runs))
