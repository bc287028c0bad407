"""Muon for the matrices of the blocks, and AdamW for everything else.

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
    """Each weight that Muon trains, with the heights of the matrices that it stacks."""
    found = _llama_matrices(model) if isinstance(model, Llama) else _custom_matrices(model)
    found = {weight: heights for weight, heights in found.items() if weight.requires_grad}
    if not found:
        raise ConfigError('optimizer.name = "muon" found no matrix that trains in the blocks. Use "adamw"')
    return found


def _llama_matrices(model: Llama) -> dict[Tensor, list[int]]:
    found: dict[Tensor, list[int]] = {}
    names = {module: name for name, module in model.named_modules()}
    for layer in linears(model):
        for weight in layer.weight, layer.lora_A, layer.lora_B:
            if weight is not None:
                found[weight] = [weight.shape[0] // layer.experts] * layer.experts
        # Fused projections are taken apart, so that the update does not depend on how a family stores them.
        if names[layer].endswith("qkv_proj"):
            found[layer.weight] = list(model.args.qkv_widths)
        elif names[layer].endswith("gate_up_proj"):
            found[layer.weight] = [layer.out_features // (2 * layer.experts)] * 2 * layer.experts
    return found


def _custom_matrices(model: CustomModel) -> dict[Tensor, list[int]]:
    """A weight with more than two dimensions is taken for a stack of experts."""
    others = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    skipped = {weight for part in model.modules() if isinstance(part, others) for weight in part.parameters()}
    return {
        weight: [weight.shape[-2]] * prod(weight.shape[:-2])
        for block in model.blocks
        for name, weight in block.named_parameters()
        if weight.ndim >= 2 and min(weight.shape[-2:]) > 1
        if weight not in skipped and not name.endswith(("bias", "norm.weight"))
    }


class Muon(StochasticAdamW):
    """`matrices` is as `find_matrices` gives it, and `dtype` is the iteration's.

    A step is a collective. It uses the matrices' gradients as scratch space.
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
        self._matrices, self._dtype = matrices, dtype

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        if weight not in self._matrices:
            return super().initial_state(weight)
        return {"step": torch.tensor(0), "momentum_buffer": torch.zeros_like(weight, dtype=self._state_dtype)}

    def _update(self, weights: dict[str, Tensor], group: dict[str, Any]) -> None:
        super()._update({name: x for name, x in weights.items() if x not in self._matrices}, group)
        matrices = [
            (weight, weight.grad, self._shard_seed(name, weight))
            for name, weight in weights.items()
            if weight in self._matrices and weight.grad is not None
        ]
        for weight, grad, seed in matrices:
            parts = local_shard(grad), local_shard(self.state[weight]["momentum_buffer"])
            for grad_piece, (momentum,) in fp32_pieces(parts, seed):
                exact = grad_piece.float()
                grad_piece.copy_(exact.lerp_(momentum.lerp_(exact, 1 - MOMENTUM), MOMENTUM))  # Nesterov
        orthogonalize_({grad: self._matrices[weight] for weight, grad, _ in matrices}, self._dtype)
        for weight, grad, seed in matrices:
            for update, (exact,) in fp32_pieces((local_shard(grad), local_shard(weight)), seed + 1):
                exact.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"])
