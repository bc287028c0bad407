"""This module pairs prompts with other examples' completions, from which KTO estimates its baseline."""

from collections.abc import Sequence

import numpy as np

from torchft.data.dataset import Dataset
from torchft.data.examples import Example, SequenceIndex, TokenSequence
from torchft.data.loader import index_sequences

_MOST_SKIPPED = 64  # neighbours with the same prompt


class Mismatched(Dataset):
    """`Mismatched` is a dataset in which each prompt is followed by another example's completion.

    The completion is that of the nearest earlier example with a different prompt. The pairing depends on the
    data alone, so the reference model's log-probabilities can be computed up front.
    """

    def __init__(self, dataset: Dataset, most_tokens: int) -> None:
        super().__init__(dataset._cache, dataset._order, split_off=True)
        self._most_tokens = most_tokens

    def example(self, id_: int) -> Example:
        """Return the prompt of example `id_` with its neighbour's completion, cut to `most_tokens`.

        KTO measures on such pairs how far the model has drifted from its reference, whatever the prompt.
        """
        own = super().example(id_)
        prompt, _, _ = _split(own.sequences[0])
        position = int(np.searchsorted(self.ids, id_))
        for back in range(1, _MOST_SKIPPED + 1):
            neighbour = self.ids[(position - back) % len(self.ids)]
            other_prompt, completion, supervised = _split(self._cache.sequence(neighbour))
            if not np.array_equal(other_prompt, prompt):
                break
        tokens = np.append(prompt, completion)
        mask = np.append(np.zeros(len(prompt), bool), supervised)
        sequence = TokenSequence(tokens[: self._most_tokens], mask[: self._most_tokens])
        return Example(own.id, (sequence,), own.extras)

    def index(self, ids: Sequence[int] | np.ndarray) -> SequenceIndex:
        """Index the mismatched examples themselves, since the token cache knows only the originals."""
        return index_sequences([self.example(id_) for id_ in ids])


def _split(sequence: TokenSequence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split a sequence at its first supervised token.

    Returns the prompt's tokens [prompt], the completion's tokens [completion], and the mask of those that are
    supervised [completion].
    """
    start = sequence.supervised.argmax()
    return sequence.tokens[:start], sequence.tokens[start:], sequence.supervised[start:]
