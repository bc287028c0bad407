"""Decides the order in which each epoch takes the examples."""

from collections.abc import Sequence

import numpy as np

from torchft.seeds import derive_seed


def permutation(size: int, *facts: int | str) -> np.ndarray:
    """Return a permutation of range(size) that depends on `facts`, such as a seed and an epoch, alone."""
    # RandomState, because NumPy promises that its results never change.
    return np.random.RandomState(np.random.MT19937(derive_seed(*facts))).permutation(size)


class Order:
    """The examples of each epoch, drawn from several parts.

    `parts` has the example ids of each entry of data.train. Without `weights`, an epoch takes every example
    once. With them it is as long, and each part fills its share of it: its quota.
    """

    def __init__(
        self,
        parts: list[np.ndarray],
        weights: Sequence[float] | None = None,
        seed: int = 0,
        shuffle: bool = False,
    ) -> None:
        self.parts = parts
        self._seed = seed
        self._shuffle = shuffle
        self.quotas = [len(part) for part in parts]  # how many examples each gives to an epoch
        if weights is not None:
            edges = np.round(np.cumsum([0, *weights]) / sum(weights) * sum(self.quotas))
            self.quotas = [max(1, int(quota)) for quota in np.diff(edges)]
        # Each part's size and quota. It is empty without weights, and is in the data's fingerprint.
        self.mix = list(zip(map(len, parts), self.quotas, strict=True)) if weights else []

    def of_epoch(self, epoch: int) -> np.ndarray:
        """Return the example ids of an epoch, which counts from 1, in the order of training."""
        ids = np.concatenate([self._draw(index, epoch) for index in range(len(self.parts))])
        if self._shuffle:
            return ids[permutation(len(ids), self._seed, "order", epoch)]
        if not self.mix:
            return ids
        # Each part's examples are spread over [0, 1), and then all are merged.
        evenly = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self.quotas])
        return ids[np.argsort(evenly, kind="stable")]

    def _draw(self, index: int, epoch: int) -> np.ndarray:
        """Return the ids that the part `index` gives to an epoch.

        A part is an endless stream of passes over its examples, and each epoch takes the next quota from it.
        So no example comes again before all have come.
        """
        part = self.parts[index]
        quota = self.quotas[index]
        if quota == len(part):
            return part
        first_pass, skipped = divmod((epoch - 1) * quota, len(part))
        last_pass = (epoch * quota - 1) // len(part)
        passes = [
            part[permutation(len(part), self._seed, "mix", index, number)] if self._shuffle else part
            for number in range(first_pass, last_pass + 1)
        ]
        return np.concatenate(passes)[skipped : skipped + quota]
