"""Which of some tokens a dataset uses, as inputs and as labels."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from torchft.data.dataset import Dataset


class TokenUse(NamedTuple):
    anywhere: set[int]
    supervised: set[int]


def find_token_use(dataset: Dataset, among: Collection[int], most_examples: int | None = None) -> TokenUse:
    """Read the examples: all of them, or about `most_examples` that are spread evenly over the data."""
    wanted, use = np.array(list(among), np.int64), TokenUse(set(), set())
    stride = max(1, len(dataset.ids) // most_examples) if most_examples else 1
    for id_ in dataset.ids[::stride]:
        for sequence in dataset.example(id_).sequences:
            found = np.isin(sequence.tokens, wanted)
            use.anywhere.update(sequence.tokens[found].tolist())
            use.supervised.update(sequence.tokens[found & sequence.supervised].tolist())
    return use
