"""The Muon optimizer trains the matrices of the blocks, and leaves every other weight to AdamW.

    momentum  = MOMENTUM * momentum + (1 - MOMENTUM) * grad
    direction = MOMENTUM * momentum + (1 - MOMENTUM) * grad
    weight    = weight * (1 - lr * weight_decay) - lr * orthogonalize(direction)

The update is that of torch.optim.Muon with adjust_lr_fn="match_rms_adamw", so one learning rate suits both.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchft.distributed.shards import local_shard
from torchft.errors import ConfigError
from torchft.model.custom import CustomModel
from torchft.model.linear import linears
from torchft.model.transformer import Llama
from torchft.optim.adamw import StochasticAdamW, fp32_pieces
from torchft.optim.orthogonalize import orthogonalize_

MOMENTUM = 0.95


def find_matrices(model: Llama | CustomModel) -> dict[Tensor, list[int]]:
    """Return the weights that Muon trains, each with the heights of the matrices that are stacked in it.

    A plain linear layer's weight is one matrix. Experts and fused projections hold several, one below the
    other, and each is orthogonalized alone: a fused qkv_proj may give [4096, 1024, 1024].
    """
    found = _llama_matrices(model) if isinstance(model, Llama) else _custom_matrices(model)
    found = {weight: heights for weight, heights in found.items() if weight.requires_grad}
    if not found:
        raise ConfigError('optimizer.name = "muon" found no matrix that trains in the blocks. Use "adamw"')
    return found


def _llama_matrices(model: Llama) -> dict[Tensor, list[int]]:
    """Return the weights and LoRA matrices of the blocks' linear layers, as `find_matrices` does."""
    found: dict[Tensor, list[int]] = {}
    names = {module: name for name, module in model.named_modules()}
    for layer in linears(model):
        for weight in layer.weight, layer.lora_A, layer.lora_B:
            if weight is not None:
                found[weight] = [weight.shape[0] // layer.experts] * layer.experts
        # Fused projections are taken apart, so that the update does not depend on how a family stores them.
        # Interleaved ones are not one below the other, so each expert's stay one matrix.
        if names[layer].endswith("qkv_proj"):
            found[layer.weight] = list(model.args.qkv_widths)
        elif names[layer].endswith("gate_up_proj") and not model.args.interleaved_experts:
            count = 2 * layer.experts  # each expert has a gate and an up projection
            found[layer.weight] = [layer.out_features // count] * count
    return found


def _custom_matrices(model: CustomModel) -> dict[Tensor, list[int]]:
    """Guess the matrices in the blocks of a user's model by their shapes, as `find_matrices` gives them.

    A weight with more than two dimensions is taken for a stack of experts.
    """
    not_linear = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    skipped = {
        weight
        for module in model.modules()
        if isinstance(module, not_linear)
        for weight in module.parameters()
    }
    return {
        weight: [weight.shape[-2]] * prod(weight.shape[:-2])
        for block in model.blocks
        for name, weight in block.named_parameters()
        if weight.ndim >= 2 and min(weight.shape[-2:]) > 1
        if weight not in skipped and not name.endswith(("bias", "norm.weight"))
    }


class Muon(StochasticAdamW):
    """An optimizer that updates the weights in `matrices` by Muon, and all others by AdamW.

    `matrices` is as `find_matrices` gives it, `dtype` is the one in which they are orthogonalized, and
    `adamw` are the arguments of `StochasticAdamW`. A step is a collective, and it overwrites the matrices'
    gradients.
    """

    def __init__(
        self,
        param_groups: ParamsT,
        *,
        matrices: Mapping[Tensor, list[int]],
        dtype: torch.dtype,
        **adamw: Any,
    ) -> None:
        super().__init__(param_groups, **adamw)
        self._matrices = matrices
        self._dtype = dtype

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        """Return a zero momentum for a weight that Muon trains, and AdamW's state for any other."""
        if weight not in self._matrices:
            return super().initial_state(weight)
        return {"step": torch.tensor(0), "momentum_buffer": torch.zeros_like(weight, dtype=self._state_dtype)}

    def _update(self, weights: dict[str, Tensor], group: dict[str, Any]) -> None:
        """Update the named `weights` of one parameter group: the matrices by Muon, the others by AdamW."""
        others = {name: weight for name, weight in weights.items() if weight not in self._matrices}
        super()._update(others, group)

        matrices = [
            (weight, weight.grad, self._shard_seed(name, weight))
            for name, weight in weights.items()
            if weight in self._matrices and weight.grad is not None
        ]
        # Each gradient is overwritten twice: by its Nesterov direction, and then by that made orthogonal.
        for weight, grad, seed in matrices:
            parts = local_shard(grad), local_shard(self.state[weight]["momentum_buffer"])
            for grad_piece, (momentum,) in fp32_pieces(parts, seed):
                exact_grad = grad_piece.float()
                momentum.lerp_(exact_grad, 1 - MOMENTUM)
                grad_piece.copy_(exact_grad.lerp_(momentum, MOMENTUM))
        orthogonalize_({grad: self._matrices[weight] for weight, grad, _ in matrices}, self._dtype)
        for weight, grad, seed in matrices:
            # Another seed, so that the weight is not rounded with the momentum's noise.
            for update, (exact_weight,) in fp32_pieces((local_shard(grad), local_shard(weight)), seed + 1):
                exact_weight.mul_(1 - group["lr"] * group["weight_decay"])
                exact_weight.add_(update, alpha=-group["lr"])
