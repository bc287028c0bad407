"""AdamW for bf16 weights or moments: fp32 arithmetic, stored with stochastic rounding.

Rounding to nearest drops every update below half of bf16's spacing, which is most of them when
fine-tuning. Rounding up or down at random, in proportion to the distance, keeps their mean.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchft.checkpoint.snapshot import local_shard
from torchft.seeds import derive_seed

# The fp32 temporaries cover this many elements at a time, never a whole embedding.
PIECE_ELEMENTS = 1 << 22


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """fp32 to bf16, without bias. A bf16 is the upper half of an fp32: add noise to the lower, and cut."""
    bits = torch.randint(1 << 16, values.shape, dtype=torch.int32, device=values.device, generator=generator)
    return bits.add_(values.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


class StochasticAdamW(torch.optim.Optimizer):
    """The noise depends on the seed, the step, the parameter's name and `shard_index` alone.

    So there is no generator to checkpoint, and ranks that hold the same shard stay equal.
    """

    def __init__(
        self,
        param_groups: ParamsT,
        *,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        state_dtype: torch.dtype,
        seed: int,
        shard_index: int,
    ) -> None:
        super().__init__(param_groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._state_dtype, self._seed, self._shard_index = state_dtype, seed, shard_index

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                if parameter.grad is not None:
                    self._step_parameter(name, parameter, parameter.grad, group)

    def _step_parameter(
        self, name: str, parameter: nn.Parameter, gradient: Tensor, group: dict[str, Any]
    ) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.tensor(0)
            state["exp_avg"] = torch.zeros_like(parameter, dtype=self._state_dtype)
            state["exp_avg_sq"] = torch.zeros_like(parameter, dtype=self._state_dtype)
        state["step"] += 1
        step = int(state["step"])
        generator = torch.Generator(parameter.device)
        generator.manual_seed(derive_seed(self._seed, step, name, self._shard_index))
        tensors = (gradient, parameter, state["exp_avg"], state["exp_avg_sq"])
        pieces = (local_shard(tensor).view(-1).split(PIECE_ELEMENTS) for tensor in tensors)
        for grad, *stored in zip(*pieces, strict=True):
            # float() copies a bf16 piece and is an fp32 piece itself, which is so updated in place.
            weight, mean, square = exact = [piece.float() for piece in stored]
            _adamw(weight, grad.float(), mean, square, step, group)
            for piece, values in zip(stored, exact, strict=True):
                if piece.dtype != torch.float32:
                    piece.copy_(round_stochastically(values, generator))


def _adamw(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, group: dict[str, Any]
) -> None:
    lr, (beta1, beta2) = group["lr"], group["betas"]
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = square.div(1 - beta2**step).sqrt_().add_(group["eps"])
    weight.mul_(1 - lr * group["weight_decay"]).addcdiv_(mean, denominator, value=-lr / (1 - beta1**step))
