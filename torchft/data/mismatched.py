"""Prompts with other examples' replies, from which KTO estimates its baseline."""

from collections.abc import Sequence

import numpy as np

from torchft.data.dataset import Dataset
from torchft.data.examples import Example, SequenceIndex, TokenSequence
from torchft.data.loader import index_sequences

_MOST_SKIPPED = 64  # neighbours with the same prompt


class Mismatched(Dataset):
    """Each example of `dataset` has the reply of the nearest before it that has another prompt.

    That depends on the data alone, so the reference's log-probabilities can be computed up front.
    """

    def __init__(self, dataset: Dataset, most_tokens: int) -> None:
        super().__init__(dataset._cache, dataset._order, split_off=True)
        self._most_tokens = most_tokens

    def example(self, id_: int) -> Example:
        own, position = super().example(id_), int(np.searchsorted(self.ids, id_))
        prompt, _, _ = _split(own.sequences[0])
        for back in range(1, _MOST_SKIPPED + 1):
            other, reply, supervised = _split(
                self._cache.sequence(self.ids[(position - back) % len(self.ids)])
            )
            if not np.array_equal(other, prompt):
                break
        tokens, mask = np.append(prompt, reply), np.append(np.zeros(len(prompt), bool), supervised)
        sequence = TokenSequence(tokens[: self._most_tokens], mask[: self._most_tokens])
        return Example(own.id, (sequence,), own.extras)

    def index(self, ids: Sequence[int] | np.ndarray) -> SequenceIndex:
        return index_sequences([self.example(id_) for id_ in ids])


def _split(sequence: TokenSequence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The prompt, the reply, and which of the reply's tokens are supervised."""
    start = sequence.supervised.argmax()
    return sequence.tokens[:start], sequence.tokens[start:], sequence.supervised[start:]
