"""From a position in the data to this rank's micro-batches, prepared ahead in a thread."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torchdata import nodes

from torchft.data.batches import build_micro_batch
from torchft.data.dataset import Dataset
from torchft.data.plan import plan_step
from torchft.model.batch import MicroBatch
from torchft.seeds import derive_seed


@dataclass(frozen=True)
class Position:
    """Where a run is in its data. It belongs to no rank."""

    epoch: int = 1
    consumed: int = 0

    def after(self, examples: int, epoch_size: int) -> "Position":
        consumed = self.consumed + examples
        return Position(self.epoch, consumed) if consumed < epoch_size else Position(self.epoch + 1)


def walk(dataset: Dataset, start: Position, batch_size: int) -> Iterator[np.ndarray]:
    """Each step's example ids, without end. An epoch's last step may be short."""
    while True:
        order = dataset.order(start.epoch)
        for first in range(start.consumed, len(order), batch_size):
            yield order[first : first + batch_size]
        start = Position(start.epoch + 1)


@dataclass(frozen=True)
class Work:
    """Some examples as one rank sees them: its own micro-batches, and counts over all ranks."""

    micro_batches: list[MicroBatch]
    supervised_tokens: np.ndarray  # of each example
    tokens: int


@dataclass(frozen=True)
class Loader:
    rank: int
    ranks: int
    budget: int
    share: bool
    seed: int
    device: torch.device

    def split(self, dataset: Dataset, ids: np.ndarray, step: int = 0) -> Work:
        outline = dataset.outline(ids)
        micro_batches = [
            build_micro_batch(
                [dataset.example(int(ids[position])) for position in positions],
                share=self.share,
                seed=derive_seed(self.seed, step, self.rank, index),
            )
            for index, positions in enumerate(
                plan_step(outline, self.ranks, self.budget, self.share)[self.rank]
            )
        ]
        if self.device.type == "cuda":
            # A new thread starts on device 0, where pinning would open a context for every rank.
            with torch.cuda.device(self.device):
                micro_batches = [batch.pin_memory() for batch in micro_batches]
        supervised = np.bincount(outline.example, outline.supervised, minlength=len(ids)).astype(np.int64)
        return Work(micro_batches, supervised, int(outline.length.sum()))

    def steps(self, dataset: Dataset, start: Position, batch_size: int, steps: range) -> Iterable[Work]:
        """The work of each of `steps`. Prefetching uses a thread: torchrun's signals would kill a process."""
        ids = walk(dataset, start, batch_size)
        work = (self.split(dataset, next(ids), step) for step in steps)
        # Without nodes.Loader, whose reference cycle would keep the thread alive after the loop is left.
        return nodes.Prefetcher(nodes.IterableWrapper(work), prefetch_factor=2)

    def once_through(self, dataset: Dataset) -> Iterator[Work]:
        """Every example once, in pieces that give each rank several micro-batches."""
        size = self.ranks * max(8, round(8 * self.budget / dataset.mean_tokens))
        for first in range(0, len(dataset.ids), size):
            yield self.split(dataset, dataset.ids[first : first + size])
