"""This module has two AdamWs: torch's fused kernel for fp32, and one that rounds stochastically for bf16.

Rounding to nearest drops every update below half of bf16's spacing, which is most of them when fine-tuning.
Stochastic rounding keeps them in expectation.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from torchft.distributed.shards import local_shard, mesh_position
from torchft.kernels.fused_adamw import fused_adamw
from torchft.optim.allocating import AllocatingOptimizer
from torchft.precision import DtypePolicy
from torchft.seeds import derive_seed

# The fp32 temporaries cover this many elements at a time, never a whole embedding.
PIECE_ELEMENTS = 1 << 22


def rounds_stochastically(policy: DtypePolicy) -> bool:
    """Return whether the policy keeps trainable weights or optimizer state in less than fp32."""
    return policy.trainable != torch.float32 or policy.optimizer != torch.float32


class AdamW(AllocatingOptimizer):
    """AdamW for fp32 weights and moments, which runs torch's fused kernel on this rank's shards.

    The kernel is given plain tensors. Given DTensors, its first call takes time quadratic in their number,
    which is seconds for an adapter.
    """

    def __init__(self, param_groups: ParamsT, *, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(param_groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        """Return zero moments, and a step count on the weight's device, where the fused kernel needs it."""
        step = local_shard(weight).new_zeros((), dtype=torch.float32)
        return {"step": step} | _zero_moments(weight, weight.dtype)

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, *, gradient_factor: Tensor | None = None, skip: Tensor | None = None
    ) -> None:
        """Update the weights with their gradients times `gradient_factor`, unless `skip` is true.

        Both arguments are scalars on the weights' device. The host reads neither, so it need not wait for the
        gradient norm to clip by it.
        """
        # The kernel's inputs for fp16 loss scaling do just this: it divides by one, and skips on the other.
        divisor = None if gradient_factor is None else gradient_factor.reciprocal().float()
        found_inf = None if skip is None else skip.float()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self._state_of(weight) for weight in weights]
            adamw(
                params=[local_shard(weight) for weight in weights],
                grads=[local_shard(weight.grad) for weight in weights],
                exp_avgs=[local_shard(state["exp_avg"]) for state in states],
                exp_avg_sqs=[local_shard(state["exp_avg_sq"]) for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                fused=True,
                grad_scale=divisor,
                found_inf=found_inf,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
            )


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round fp32 `values` up or down to bf16 at random, so that the result's expectation is exact.

    A bf16 number is the upper 16 bits of an fp32 one. Uniform noise is added to the lower 16 bits, which may
    carry into the upper ones, and the lower ones are then cleared.
    """
    bits = torch.randint(1 << 16, values.shape, dtype=torch.int32, device=values.device, generator=generator)
    bits.add_(values.view(torch.int32))
    return bits.bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


class StochasticAdamW(AllocatingOptimizer):
    """AdamW for bf16 weights or moments, which computes in fp32 and rounds the results stochastically.

    The noise depends only on the seed, the step, the parameter's name and the shard's index. So there is no
    generator to checkpoint, and ranks that hold the same shard stay equal. Each parameter group must have
    `param_names`. `fused` picks the compiled kernel in place of `plain_adamw`.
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
        fused: bool = False,
    ) -> None:
        super().__init__(param_groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._state_dtype = state_dtype
        self._seed = seed
        self._kernel = fused_adamw if fused else plain_adamw

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        """Return zero moments in the state's dtype, and a step count on the host."""
        return {"step": torch.tensor(0)} | _zero_moments(weight, self._state_dtype)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Count a step for each weight that has a gradient, and update those weights."""
        for group in self.param_groups:
            named = zip(group["param_names"], group["params"], strict=True)
            weights = {name: weight for name, weight in named if weight.grad is not None}
            for weight in weights.values():
                self._state_of(weight)["step"] += 1
            self._update(weights, group)

    def _update(self, weights: dict[str, Tensor], group: dict[str, Any]) -> None:
        """Update the named `weights`, all of the parameter group `group`. A subclass overrides this."""
        tensors = []
        steps = []
        seeds = []
        for name, weight in weights.items():
            assert weight.grad is not None
            state = self.state[weight]
            parts = weight.grad, weight, state["exp_avg"], state["exp_avg_sq"]
            tensors.append([local_shard(part) for part in parts])
            steps.append(int(state["step"]))
            seeds.append(self._shard_seed(name, weight))
        if tensors:
            self._kernel(tensors, steps, seeds, group)

    def _shard_seed(self, name: str, weight: Tensor) -> int:
        """Return the seed of the rounding noise for this rank's shard of `weight`, in the current step."""
        shard, _ = mesh_position(weight, "shard")
        return derive_seed(self._seed, int(self.state[weight]["step"]), name, shard)


def _zero_moments(weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return AdamW's first and second moments for `weight` before any step, sharded like it."""
    return {key: torch.zeros_like(weight, dtype=dtype) for key in ("exp_avg", "exp_avg_sq")}


def store(target: Tensor, values: Tensor, generator: torch.Generator) -> None:
    """Write the fp32 `values` into `target`, rounding stochastically if `target` is bf16.

    `values` is `target.float()` after an update in place. For an fp32 target that is `target` itself, so
    nothing is left to write.
    """
    if values is not target:
        target.copy_(round_stochastically(values, generator) if target.dtype == torch.bfloat16 else values)


def fp32_pieces(parts: Sequence[Tensor], seed: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Go through a gradient and its companion tensors a piece at a time, to update the companions in fp32.

    `parts` are the gradient and then tensors of the same size, such as a weight and its moments. Each item is
    a flat piece of the gradient, and a list of the same piece of each companion in fp32. What the caller
    changes in that list's tensors is written back, with stochastic rounding from `seed`.
    """
    generator = torch.Generator(parts[0].device).manual_seed(seed)
    for grad, *stored in zip(*(part.view(-1).split(PIECE_ELEMENTS) for part in parts), strict=True):
        exact = [piece.float() for piece in stored]
        yield grad, exact
        for piece, values in zip(stored, exact, strict=True):
            store(piece, values, generator)


def plain_adamw(
    tensors: Sequence[Sequence[Tensor]], steps: Sequence[int], seeds: Sequence[int], group: dict[str, Any]
) -> None:
    """Take an AdamW step with stochastic rounding in plain PyTorch. `fused_adamw` is its compiled form.

    Each entry of `tensors` is (gradient, weight, first moment, second moment), and has its step count in
    `steps` and the seed of its rounding noise in `seeds`. `group` has the hyperparameters.
    """
    for parts, step, seed in zip(tensors, steps, seeds, strict=True):
        for grad, (weight, mean, square) in fp32_pieces(parts, seed):
            adamw_update(weight, grad.float(), mean, square, step, group)


def adamw_update(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, group: dict[str, Any]
) -> None:
    """Apply AdamW's update number `step` (from 1) in place, to fp32 tensors of one shape.

    `mean` and `square` are the first and second moments, and `group` has the hyperparameters:

        mean   = beta1 * mean + (1 - beta1) * grad
        square = beta2 * square + (1 - beta2) * grad^2
        weight = weight * (1 - lr * weight_decay)
                 - lr * (mean / (1 - beta1^step)) / (sqrt(square / (1 - beta2^step)) + eps)
    """
    lr = group["lr"]
    beta1, beta2 = group["betas"]
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = square.div(1 - beta2**step).sqrt_().add_(group["eps"])
    weight.mul_(1 - lr * group["weight_decay"])
    weight.addcdiv_(mean, denominator, value=-lr / (1 - beta1**step))
