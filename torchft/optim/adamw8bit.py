"""AdamW with a byte for each moment, and a scale for each block of a row.

Blocks never cross rows, so codes and scales are sharded like their weight, on any number of ranks.

The second moment's root is scale * (code / 255)^2, with a code of at least 1: a wide range, and never zero.
The first moment is kept as its ratio to that root, scale * code / 127, so that a small root cannot magnify
its error. Codes are rounded stochastically, because a step's decay is far below their spacing.
"""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.distributed.shards import flattened_shard_rows, local_shard
from torchft.optim.adamw import PIECE_ELEMENTS, StochasticAdamW, adamw_update, store
from torchft.seeds import derive_seed

BLOCK = 64
_STATE = ("ratio_codes", "ratio_scales", "root_codes", "root_scales")
_SMALLEST_SCALE = 1e-12  # the square of its smallest root is still an fp32 number


class AdamW8bit(StochasticAdamW):
    """Norms and biases keep plain moments. Their one dimension is sharded, so it cannot be cut in blocks."""

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        if weight.ndim < 2:
            return super().initial_state(weight)
        blocks = weight.detach()[..., ::BLOCK]
        return {
            "step": torch.tensor(0),
            "ratio_codes": torch.zeros_like(weight, dtype=torch.int8),
            "ratio_scales": torch.zeros_like(blocks, dtype=torch.bfloat16),
            "root_codes": torch.zeros_like(weight, dtype=torch.uint8),
            "root_scales": torch.zeros_like(blocks, dtype=torch.bfloat16),
        }

    def _update(self, weights: dict[str, Tensor], group: dict[str, Any]) -> None:
        super()._update({name: weight for name, weight in weights.items() if weight.ndim < 2}, group)
        for name, weight in weights.items():
            if weight.ndim >= 2:
                self._update_matrix(name, weight, group)

    def _update_matrix(self, name: str, weight: Tensor, group: dict[str, Any]) -> None:
        assert weight.grad is not None
        state, width = self.state[weight], weight.shape[-1]
        step, rows = int(state["step"]), flattened_shard_rows(weight)
        parts = [local_shard(x).flatten(0, -2) for x in (weight.grad, weight, *(state[k] for k in _STATE))]
        # An element's noise is its row's plus its column's, modulo 1: uniform, and the same on any layout.
        generator = torch.Generator(weight.device).manual_seed(derive_seed(self._seed, step, name))
        noise = torch.rand(prod(weight.shape[:-1]) + width, device=weight.device, generator=generator)
        parts.append(noise[rows.start : rows.stop, None])
        generator.manual_seed(self._shard_seed(name, weight))

        pieces = zip(*(part.split(max(PIECE_ELEMENTS // width, 1)) for part in parts), strict=True)
        for grad, stored, *quantized, row_noise in pieces:
            exact, (mean, square) = stored.float(), _dequantize(*quantized)
            adamw_update(exact, grad.float(), mean, square, step, group)
            store(stored, exact, generator)
            _quantize(mean, square, (row_noise + noise[-width:]).frac_(), *quantized)


def _dequantize(
    ratio_codes: Tensor, ratio_scales: Tensor, root_codes: Tensor, root_scales: Tensor
) -> tuple[Tensor, Tensor]:
    """The first and the second moment."""
    root = _blocks(root_codes.float()).square_().mul_(root_scales.float()[..., None] / 255**2)
    mean = _blocks(ratio_codes.float()).mul_(ratio_scales.float()[..., None] / 127).mul_(root)
    return _rows(mean, root_codes), _rows(root.square_(), root_codes)


def _quantize(
    mean: Tensor,
    square: Tensor,
    noise: Tensor,
    ratio_codes: Tensor,
    ratio_scales: Tensor,
    root_codes: Tensor,
    root_scales: Tensor,
) -> None:
    """It overwrites the moments too."""
    root = _blocks(square).sqrt_()
    scales = _set_scales(root_scales, root)
    # Raised before the ratio is taken, or the smallest code would raise the first moment too.
    ratio = _blocks(mean).div_(root.clamp_(min=scales / 255**2))
    ratio.mul_(127 / _set_scales(ratio_scales, ratio.abs()))
    ratio_codes.copy_(_rows(ratio, noise).add_(noise).floor_())
    root.mul_(255**2 / scales).sqrt_()
    root_codes.copy_(_rows(root, noise).add_(noise).clamp_(min=1))


def _set_scales(scales: Tensor, sizes: Tensor) -> Tensor:
    """To each block's largest size, with a margin that keeps it above that in bf16."""
    return scales.copy_(sizes.amax(-1).clamp_(min=_SMALLEST_SCALE).mul_(1 + 2**-7)).float()[..., None]


def _blocks(rows: Tensor) -> Tensor:
    """[rows, width] to [rows, blocks, size]. A row's last block is padded with zeros."""
    size = min(BLOCK, rows.shape[1])
    padding = -rows.shape[1] % size
    return (F.pad(rows, (0, padding)) if padding else rows).unflatten(1, (-1, size))


def _rows(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(1)[:, : like.shape[1]]
