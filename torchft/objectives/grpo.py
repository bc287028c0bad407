"""Group relative policy optimization (GRPO), with the loss averaged over tokens as in DAPO."""

import numpy as np
import torch
from torch import Tensor

from torchft.config import GRPOConfig
from torchft.model.batch import MicroBatch
from torchft.model.head import Head


def group_advantages(rewards: np.ndarray, scale: bool) -> np.ndarray:
    """`rewards` has a row for each group. Equal ones give exactly 0, whatever their mean rounds to."""
    advantages = (rewards - rewards.mean(1, keepdims=True)) * (np.ptp(rewards, 1, keepdims=True) > 0)
    return advantages / (rewards.std(1, ddof=1, keepdims=True) + 1e-4) if scale else advantages


class GRPOObjective:
    """A sequence has its "advantage". A target has log-probabilities: "sampled", "old" and "reference"."""

    on_policy = True  # the weights are still those that sampled the replies

    def __init__(self, config: GRPOConfig) -> None:
        self._config = config

    def weights(self, supervised_tokens: np.ndarray) -> np.ndarray:
        return supervised_tokens

    def log_probs(self, batch: MicroBatch, head: Head) -> Tensor:
        return head.log_probs(self._config.temperature)

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        config, log_probs, given = self._config, self.log_probs(batch, head), batch.target_extras
        advantages = batch.extras["advantage"][batch.target_sequences]
        ratios = (log_probs - (log_probs.detach() if self.on_policy else given["old"])).exp()
        bounded = ratios.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
        values = {"loss": -torch.minimum(ratios * advantages, bounded * advantages)}
        if config.beta:
            gaps = given["reference"] - log_probs
            # The ratio makes this estimate's gradient that of the divergence itself.
            values["kl"] = (gaps.expm1() - gaps) * ratios
            values["loss"] = values["loss"] + config.beta * values["kl"]
        if self.on_policy:
            values["log_prob_difference"] = (log_probs - given["sampled"]).abs()
        else:
            values["clipped_share"] = bounded * advantages < ratios * advantages
        return {name: (each * batch.target_weights).double().sum() for name, each in values.items()}
