"""What a run minimizes."""

from typing import Protocol

import numpy as np
from torch import Tensor

from torchft.model.batch import MicroBatch
from torchft.model.head import Head


class Objective(Protocol):
    """A step's loss is the sum of its micro-batches' loss sums over the sum of its examples' weights."""

    def weights(self, supervised_tokens: np.ndarray) -> np.ndarray:
        """Each example's weight, given how many supervised tokens each has."""
        ...

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        """Sums over the micro-batch: "loss", and any others to log, with the same keys every time.

        It runs inside the model's forward. A filler has no examples: its sums must be zero, and its
        loss must still come from `head`.
        """
        ...


class SupervisedObjective:
    """Cross-entropy, averaged over the step's supervised tokens."""

    def weights(self, supervised_tokens: np.ndarray) -> np.ndarray:
        return supervised_tokens

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        return {"loss": head.loss_sum()}
