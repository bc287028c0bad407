"""Distillation: the divergence from a frozen teacher's next-token distribution."""

import numpy as np
import torch
from torch import Tensor, nn

from torchft.config import DistillConfig
from torchft.model.batch import MicroBatch
from torchft.model.head import Head

_NEVER = -1e30  # a logit of probability 0. It is finite, so that a difference of two is not NaN


class DistillationObjective:
    """It is no `nn.Module`, so that the teacher is neither trained nor saved."""

    teacher: nn.Module  # loaded after the student

    def __init__(self, config: DistillConfig, left_out: Tensor) -> None:
        """`left_out` marks the rows of the teacher's head that are not a token of both models."""
        self._config, self._left_out = config, left_out

    def weights(self, supervised_tokens: np.ndarray) -> np.ndarray:
        return supervised_tokens

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        config = self._config
        # FSDP leaves the teacher's output layer gathered, so its head serves until the student's backward.
        with torch.no_grad():
            teacher_head = self.teacher(batch, lambda _, head: head)

        def divergence(logits: Tensor, targets: slice) -> Tensor:
            wanted = teacher_head.logits_of(targets)
            rows = min(logits.shape[1], wanted.shape[1])  # further ones are padding
            student, teacher = (
                (x[:, :rows] / config.temperature).masked_fill_(self._left_out[:rows], _NEVER).log_softmax(-1)
                for x in (logits, wanted)
            )
            p, q = (teacher, student) if config.divergence == "forward" else (student, teacher)
            return (p.exp() * (p - q)).sum(-1)

        kl = head.sum_over_logits(divergence)
        sums = {"loss": config.kl_weight * config.temperature**2 * kl, "kl": kl}
        if config.kl_weight < 1 or not torch.is_grad_enabled():  # an evaluation always shows it
            sums["cross_entropy"] = head.loss_sum()
            sums["loss"] = sums["loss"] + (1 - config.kl_weight) * sums["cross_entropy"]
        return sums
