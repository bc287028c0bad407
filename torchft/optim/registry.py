"""The optimizers that `optimizer.name` can name. A new one is a file beside this one, and a case here."""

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
    """`fused` says that AdamW's compiled kernel for stochastic rounding has passed its check."""
    settings: dict[str, Any] = config.model_dump(include={"lr", "eps"})
    settings["betas"] = tuple(config.betas)
    rounding: dict[str, Any] = {"state_dtype": policy.optimizer, "seed": seed, "fused": fused}
    match config.name:
        case "adamw" if rounds_stochastically(policy):
            return StochasticAdamW(groups, **settings, **rounding)
        case "adamw":
            return AdamW(groups, **settings)
        case "adamw8bit":
            return AdamW8bit(groups, **settings, **rounding)
        case "muon":
            # bf16 would magnify the rounding that differs between fp32 layouts, and fp16 GPUs may lack it.
            dtype = torch.bfloat16 if policy.compute == torch.bfloat16 else torch.float32
            return Muon(groups, matrices=find_matrices(model), dtype=dtype, **settings, **rounding)
        case unknown:
            assert_never(unknown)


@lru_cache(maxsize=4)  # the planner tries many layouts
def state_tensors(model: Llama, name: str, policy: DtypePolicy) -> list[Tensor]:
    """The state of a model on the meta device, without the counters. Each is sharded like its weight."""
    config = OptimizerConfig.model_validate({"name": name})
    weights = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    optimizer = make_optimizer(parameter_groups(weights, config), model, config, policy)
    return [x for weight in weights.values() for x in optimizer.initial_state(weight).values() if x.ndim]


def parameter_groups(trainable: Mapping[str, nn.Parameter], config: OptimizerConfig) -> ParamGroups:
    matrices = {name: weight for name, weight in trainable.items() if weight.ndim > 1}
    norms_and_biases = {name: weight for name, weight in trainable.items() if weight.ndim <= 1}
    return [
        {"params": [*weights.values()], "param_names": [*weights], "lr": config.lr, "weight_decay": decay}
        for weights, decay in [(matrices, config.weight_decay), (norms_and_biases, 0.0)]
        if weights
    ]
