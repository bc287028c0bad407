"""Losses on preferences: DPO, IPO, SimPO and ORPO on pairs, and KTO on labelled replies.

Where a loss has a reference, that is the model which the run starts from. Its log-probabilities are computed
once, up front.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.config import Config
from torchft.model.batch import MicroBatch
from torchft.model.head import Head


def reply_sums(batch: MicroBatch, values: Tensor) -> Tensor:
    """Over each sequence's targets, in fp64: these losses take small differences of large sums."""
    weighted = (values * batch.target_weights).double()
    return weighted.new_zeros(batch.sequences).index_add(0, batch.target_sequences, weighted)


def reply_lengths(batch: MicroBatch) -> Tensor:
    return reply_sums(batch, batch.target_weights).clamp(min=1)


class PreferenceLoss(ABC):
    """A mean over examples, of a function of each reply's log-probability."""

    def __init__(self, config: Config) -> None:
        self._config, self._beta = config, config.preference_beta

    def weights(self, supervised_tokens: np.ndarray) -> np.ndarray:
        return np.ones_like(supervised_tokens)

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        return self.sums(batch, reply_sums(batch, head.log_probs()))

    def sums(self, batch: MicroBatch, log_probs: Tensor) -> dict[str, Tensor]:
        # The slice drops a padding batch's only sequence, so its sums are zero but still differentiable.
        losses, margins = (each[: len(batch.example_ids)] for each in self._losses(batch, log_probs))
        return {"loss": losses.sum(), "reward_margin": margins.sum(), "reward_accuracy": (margins > 0).sum()}

    def chosen(self, batch: MicroBatch) -> Tensor:
        """Which sequences are to be made likelier."""
        return torch.arange(batch.sequences, device=batch.tokens.device) % 2 == 0

    @abstractmethod
    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's loss, and by how much its rewards favour what is preferred."""


class _WithReference(PreferenceLoss):
    def prepare(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        return {"log_probs": reply_sums(batch, head.log_probs())}


def _lead(values: Tensor) -> Tensor:
    """Each pair's chosen, less its rejected."""
    chosen, rejected = values[: len(values) // 2 * 2].view(-1, 2).unbind(1)
    return chosen - rejected


class DPOObjective(_WithReference):
    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        margins = _lead(self._beta * (log_probs - batch.extras["log_probs"]))
        return -F.logsigmoid(margins), margins


class IPOObjective(_WithReference):
    """On means over a reply's tokens, as in TRL."""

    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        gains = log_probs - batch.extras["log_probs"]
        return (_lead(gains / reply_lengths(batch)) - 0.5 / self._beta).square(), self._beta * _lead(gains)


class SimPOObjective(PreferenceLoss):
    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        margins = self._beta * _lead(log_probs / reply_lengths(batch))
        return -F.logsigmoid(margins - self._config.train.simpo_gamma), margins


class ORPOObjective(PreferenceLoss):
    """The chosen reply's mean cross-entropy, plus beta times the loss of the odds ratio."""

    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        means = log_probs / reply_lengths(batch)
        # A reply that is certain in fp32 would have infinite odds.
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-12)))
        ratios = _lead(log_odds)
        return -means[::2][: len(ratios)] - self._beta * F.logsigmoid(ratios), self._beta * _lead(means)


class KTOObjective(_WithReference):
    baseline = 0.0  # the estimate of the KL divergence from the reference, which is set before each pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.label_weights = config.kto  # whose defaults are set once the data has been counted

    def chosen(self, batch: MicroBatch) -> Tensor:
        return batch.extras["label"]

    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        config, good, gains = self.label_weights, self.chosen(batch), log_probs - batch.extras["log_probs"]
        scale = torch.where(good, self._beta, gains.new_full((), -self._beta))
        weights = torch.where(good, config.desirable_weight, gains.new_full((), config.undesirable_weight))
        return weights * torch.sigmoid(scale * (self.baseline - gains)), scale * gains


class MeanGain(PreferenceLoss):
    """Over the reference, in log-probability. On mismatched replies, that is KTO's baseline."""

    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        gains = log_probs - batch.extras["log_probs"]
        return gains, gains


PREFERENCE_LOSSES: dict[str, type[PreferenceLoss]] = {
    "sigmoid": DPOObjective,
    "ipo": IPOObjective,
    "simpo": SimPOObjective,
    "orpo": ORPOObjective,
    "kto": KTOObjective,
}


class PreferenceEvaluation:
    """The chosen replies' cross-entropy and token count. With `rewards`, the loss's own figures too."""

    def __init__(self, loss: PreferenceLoss, rewards: bool) -> None:
        self._loss, self._rewards, self.weights = loss, rewards, loss.weights

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        log_probs, chosen = reply_sums(batch, head.log_probs()), self._loss.chosen(batch)
        sums = self._loss.sums(batch, log_probs) if self._rewards else {}
        if sums and not isinstance(self._loss, KTOObjective):  # whose loss would need its baseline
            sums["dpo_loss"] = sums["loss"]
        tokens = batch.target_weights * chosen[batch.target_sequences]
        return sums | {"loss": -(log_probs * chosen).sum(), "chosen_tokens": tokens.sum()}
