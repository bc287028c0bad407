"""What the training loop asks of an objective."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchft.errors import UserError
from torchft.model.batch import MicroBatch
from torchft.model.head import Head

logger = logging.getLogger(__name__)


class Objective(Protocol):
    """A step's loss is the sum of its micro-batches' losses, divided by the sum of its examples' weights.

    If it is an `nn.Module`, its parameters train too. If it has `prepare(batch, head)`, that runs once over
    every example before the first step, without gradients, and returns a dict of tensors with a row for each
    sequence. The rows are checkpointed, and come back as `batch.extras`.
    """

    def weights(self, supervised_tokens: np.ndarray) -> np.ndarray:
        """Each example's weight, given how many supervised tokens each has."""
        ...

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        """Sums over the micro-batch: "loss", and any others to log.

        It runs inside the model's forward. A padding batch has no examples: its sums must be zero, and its
        loss must still come from `head`.
        """
        ...


def objective_sums(model: Callable[..., Any], batch: MicroBatch, objective: Objective) -> dict[str, Tensor]:
    """A forward pass. The objective may be a user's, so its result is checked."""
    sums = model(batch, objective)
    # Names that start with _ are the engine's own sums.
    if not isinstance(sums, dict) or "loss" not in sums or any(name.startswith("_") for name in sums):
        raise UserError(
            f'{type(objective).__name__} must return a dict with the key "loss", and none that starts with _'
        )
    if part := batch.context_slice:  # each rank that holds the micro-batch answers for a share of its sums
        return {name: torch.as_tensor(x).double() / part.ranks for name, x in sums.items()}
    return sums


def has_prepare_pass(objective: Objective) -> bool:
    if not callable(prepare := getattr(objective, "prepare", None)):
        return False
    # By the names, since a program may have an unrelated method that is called so.
    if list(inspect.signature(prepare).parameters)[:2] != ["batch", "head"]:
        logger.warning("%s.prepare does not take (batch, head), so it is not run", type(objective).__name__)
        return False
    return True
