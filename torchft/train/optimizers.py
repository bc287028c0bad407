"""Which optimizer a run gets, and over which parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from torchft.config import OptimizerConfig
from torchft.precision import DtypePolicy
from torchft.train.stochastic_adamw import StochasticAdamW

# Called with parameter groups that carry `lr` and `weight_decay`, as a torch optimizer's class is.
OptimizerFactory = Callable[[list[dict[str, Any]]], Optimizer]


def parameter_groups(model: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    matrices = [weight for weight in trainable if weight.ndim > 1]
    norms_and_biases = [weight for weight in trainable if weight.ndim == 1]
    return [
        {"params": weights, "lr": config.lr, "weight_decay": decay}
        for weights, decay in [(matrices, config.weight_decay), (norms_and_biases, 0.0)]
        if weights
    ]


def adamw(
    model: nn.Module, config: OptimizerConfig, policy: DtypePolicy, seed: int, shard_index: int
) -> OptimizerFactory:
    settings: dict[str, Any] = {"lr": config.lr, "betas": tuple(config.betas), "eps": config.eps}
    if policy.trainable == policy.optimizer == torch.float32:
        return lambda groups: AdamW(groups, fused=True, **settings)
    names = {weight: name for name, weight in model.named_parameters()}
    return lambda groups: StochasticAdamW(
        groups, state_dtype=policy.optimizer, seed=seed, shard_index=shard_index, names=names, **settings
    )
