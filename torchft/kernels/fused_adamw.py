"""AdamW with stochastic rounding to bf16, as one compiled kernel for a whole tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchft.kernels.compile import call_compiled

_WORD = 0xFFFFFFFF


class _Settings(NamedTuple):
    """The numbers of one tensor's update. They reach the kernel as a row of a tensor, in this order."""

    one_minus_beta1: float
    one_minus_beta2: float
    decay: float  # what multiplies the weight
    eps: float
    step_size: float  # the learning rate, with the first moment's bias correction
    second_correction: float
    seed: int
    padding: int = 0  # keeps the next row aligned


_SEED = _Settings._fields.index("seed")


@torch.no_grad()
def fused_adamw(
    tensors: Sequence[Sequence[Tensor]], steps: Sequence[int], seeds: Sequence[int], group: dict[str, Any]
) -> None:
    """Update each (gradient, weight, first moment, second moment), with a parameter group's settings.

    The tensors change in place, and those in bf16 are rounded stochastically. `steps` and `seeds` have each
    weight's step count, and the seed of its rounding.
    """
    lr = group["lr"]
    beta1, beta2 = group["betas"]
    rows = [
        _Settings(
            one_minus_beta1=1 - beta1,
            one_minus_beta2=1 - beta2,
            decay=1 - lr * group["weight_decay"],
            eps=group["eps"],
            step_size=lr / (1 - beta1**step),
            second_correction=1 / (1 - beta2**step),
            seed=seed & _WORD,
        )
        for step, seed in zip(steps, seeds, strict=True)
    ]
    # Passed as a tensor, since each new Python scalar would cause a recompile.
    settings = torch.tensor(rows, dtype=torch.float64).to(tensors[0][0].device, non_blocking=True)
    for row, parts in zip(settings, tensors, strict=True):
        flat = [part.view(-1).data for part in parts]  # .data, or Dynamo guards on each base's shape
        call_compiled(_update, row.data, *flat, varying=flat)


def _update(settings: Tensor, grad: Tensor, weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    """Take one AdamW step in place, on flat tensors. `settings` holds the fields of `_Settings`."""
    one_minus_beta1, one_minus_beta2, decay, eps, step_size, correction = (
        settings[index].float() for index in range(_SEED)
    )
    grad = grad.float()
    mean = exp_avg.float() + one_minus_beta1 * (grad - exp_avg.float())
    square = exp_avg_sq.float() + one_minus_beta2 * (grad * grad - exp_avg_sq.float())
    updated = decay * weight.float() - step_size * mean / ((square * correction).sqrt() + eps)
    # Each element gets 32 random bits: the lower 16 round its weight, and the upper 16 its moments.
    noise = _hash(torch.arange(len(grad), device=grad.device) + settings[_SEED].long())
    _store(weight, updated, noise & 0xFFFF)
    _store(exp_avg, mean, noise >> 16)
    _store(exp_avg_sq, square, noise >> 16)


def _hash(numbers: Tensor) -> Tensor:
    """Hash each number to 32 random bits. torch's generator cannot be seeded inside a compiled kernel."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        numbers = numbers & _WORD
        numbers = (numbers ^ numbers >> 15) * multiplier
    numbers = numbers & _WORD
    return numbers ^ numbers >> 15


def _store(target: Tensor, values: Tensor, noise: Tensor) -> None:
    """Round stochastically. bf16 is the upper half of fp32, so add noise to the lower half and truncate."""
    if target.dtype == torch.bfloat16:
        values = ((values.view(torch.int32) + noise.int()) & -0x10000).view(torch.float32)
    target.copy_(values)
