"""Finds which of some tokens a dataset uses, as inputs and as labels."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from torchft.data.dataset import Dataset


class TokenUse(NamedTuple):
    """The token ids that occur anywhere in the data, and those of them that are supervised somewhere."""

    anywhere: set[int]
    supervised: set[int]


def find_token_use(dataset: Dataset, among: Collection[int], most_examples: int | None = None) -> TokenUse:
    """Return which of the ids in `among` occur in the dataset.

    With `most_examples`, only about that many examples are read, spread evenly over the data.
    """
    wanted = np.array(list(among), np.int64)
    use = TokenUse(set(), set())
    stride = max(1, len(dataset.ids) // most_examples) if most_examples else 1
    for id_ in dataset.ids[::stride]:
        for sequence in dataset.example(id_).sequences:
            found = np.isin(sequence.tokens, wanted)
            use.anywhere.update(sequence.tokens[found].tolist())
            use.supervised.update(sequence.tokens[found & sequence.supervised].tolist())
    return use
