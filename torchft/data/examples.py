"""What the token cache gives to the step plan and to micro-batches."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TokenSequence:
    tokens: np.ndarray
    # supervised[i]: the loss covers predicting tokens[i] from those before it. Never true at 0.
    supervised: np.ndarray


@dataclass(frozen=True)
class Example:
    """Sequences that are never separated: one for SFT; the chosen, then the rejected, for DPO."""

    id: int
    sequences: tuple[TokenSequence, ...]


@dataclass(frozen=True)
class Outline:
    """All that planning needs to know of some examples: an entry a sequence, in lexicographic order."""

    example: np.ndarray  # the position of the sequence's example among those asked for
    length: np.ndarray
    supervised: np.ndarray  # how many of its tokens are supervised
    shared: np.ndarray  # the length of its common prefix with the entry before; 0 for the first
