"""The order in which each epoch takes the examples."""

from collections.abc import Sequence

import numpy as np

from torchft.seeds import derive_seed


def permutation(size: int, *facts: int | str) -> np.ndarray:
    # RandomState, because NumPy promises that its results never change.
    return np.random.RandomState(np.random.MT19937(derive_seed(*facts))).permutation(size)


class Order:
    def __init__(
        self,
        parts: list[np.ndarray],
        weights: Sequence[float] | None = None,
        seed: int = 0,
        shuffle: bool = False,
    ) -> None:
        """`parts` are the example ids of each dataset in the mix."""
        self.parts, self._seed, self._shuffle = parts, seed, shuffle
        self.quotas = [len(part) for part in parts]  # how many examples each gives to an epoch
        if weights is not None:
            edges = np.round(np.cumsum([0, *weights]) / sum(weights) * sum(self.quotas))
            self.quotas = [max(1, int(quota)) for quota in np.diff(edges)]
        self.mix = list(zip(map(len, parts), self.quotas, strict=True)) if weights else []

    def of_epoch(self, epoch: int) -> np.ndarray:
        ids = np.concatenate([self._draw(index, epoch) for index in range(len(self.parts))])
        if self._shuffle:
            return ids[permutation(len(ids), self._seed, "order", epoch)]
        if not self.mix:
            return ids
        evenly = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self.quotas])
        return ids[np.argsort(evenly, kind="stable")]

    def _draw(self, index: int, epoch: int) -> np.ndarray:
        """A part goes round and round through the epochs: no example comes again before all have come."""
        part, quota = self.parts[index], self.quotas[index]
        if quota == len(part):
            return part
        first, skipped = divmod((epoch - 1) * quota, len(part))
        rounds = range(first, -(-epoch * quota // len(part)))
        stream = [
            part[permutation(len(part), self._seed, "mix", index, number)] if self._shuffle else part
            for number in rounds
        ]
        return np.concatenate(stream)[skipped : skipped + quota]
