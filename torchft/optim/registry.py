"""This module builds the optimizer that `optimizer.name` names. A new one is a file, and a case here."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchft.config import OptimizerConfig
from torchft.model.custom import CustomModel
from torchft.model.transformer import Llama
from torchft.optim.adamw import AdamW, StochasticAdamW, rounds_stochastically
from torchft.optim.adamw8bit import AdamW8bit
from torchft.optim.allocating import AllocatingOptimizer
from torchft.optim.muon import Muon, find_matrices
from torchft.precision import DtypePolicy

ParamGroups = list[dict[str, Any]]
# A custom optimizer passed to the Trainer. It is called like a torch optimizer class.
OptimizerFactory = Callable[[ParamGroups], Optimizer]


def make_optimizer(
    groups: ParamGroups,
    model: Llama | CustomModel,
    config: OptimizerConfig,
    policy: DtypePolicy,
    seed: int = 0,
    fused: bool = False,
) -> AllocatingOptimizer:
    """Build the optimizer that `config` names, for the parameter `groups` of `model`.

    `seed` is for stochastic rounding. `fused` says that AdamW's compiled kernel for that has passed its
    start-up check.
    """
    settings: dict[str, Any] = {"lr": config.lr, "eps": config.eps, "betas": tuple(config.betas)}
    rounding: dict[str, Any] = {"state_dtype": policy.optimizer, "seed": seed, "fused": fused}
    match config.name:
        case "adamw" if rounds_stochastically(policy):
            return StochasticAdamW(groups, **settings, **rounding)
        case "adamw":
            return AdamW(groups, **settings)
        case "adamw8bit":
            return AdamW8bit(groups, **settings, **rounding)
        case "muon":
            # Only a bf16 run iterates in bf16. That would magnify the small differences between an fp32
            # run's layouts, and the GPU of an fp16 run may lack it.
            dtype = torch.bfloat16 if policy.compute == torch.bfloat16 else torch.float32
            return Muon(groups, matrices=find_matrices(model), dtype=dtype, **settings, **rounding)
        case unknown:
            assert_never(unknown)


@lru_cache(maxsize=4)  # the planner tries many layouts
def state_tensors(model: Llama, name: str, policy: DtypePolicy) -> list[Tensor]:
    """Return the state that the optimizer `name` would keep for `model`, for the planner to count.

    The model is on the meta device, so nothing is allocated. Step counters are left out. In a run, each of
    these tensors is sharded like its weight.
    """
    config = OptimizerConfig.model_validate({"name": name})
    weights = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    optimizer = make_optimizer(parameter_groups(weights, config), model, config, policy)
    states = [optimizer.initial_state(weight) for weight in weights.values()]
    return [tensor for state in states for tensor in state.values() if tensor.ndim > 0]


def parameter_groups(trainable: Mapping[str, nn.Parameter], config: OptimizerConfig) -> ParamGroups:
    """Group the `trainable` weights for an optimizer: matrices get weight decay, and vectors get none."""
    matrices = {name: weight for name, weight in trainable.items() if weight.ndim > 1}
    norms_and_biases = {name: weight for name, weight in trainable.items() if weight.ndim <= 1}
    return [
        {
            "params": list(weights.values()),
            "param_names": list(weights),
            "lr": config.lr,
            "weight_decay": decay,
        }
        for weights, decay in [(matrices, config.weight_decay), (norms_and_biases, 0.0)]
        if weights
    ]
