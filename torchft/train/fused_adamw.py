"""AdamW for fp32 weights and moments."""

import torch
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from torchft.checkpoint.snapshot import local_shard


class AdamW(torch.optim.Optimizer):
    """torch's fused kernel on this rank's shards.

    Given DTensors, that kernel's first call takes time quadratic in their number: seconds, for an adapter.
    """

    def __init__(self, param_groups: ParamsT, *, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(param_groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state["step"] = local_shard(weight).new_zeros(())
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
            adamw(
                params=[local_shard(weight) for weight in weights],
                grads=[local_shard(weight.grad) for weight in weights],
                exp_avgs=[local_shard(state["exp_avg"]) for state in states],
                exp_avg_sqs=[local_shard(state["exp_avg_sq"]) for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
            )
