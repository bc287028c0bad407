"""8-bit AdamW keeps a byte for each element of each moment, and a scale for each block of a row.

Blocks never cross rows, so codes and scales are sharded like their weight, on any number of ranks.

    root          = root_scale * (root_code / 255)^2        root_code is 1 to 255
    second moment = root^2
    first moment  = root * ratio_scale * ratio_code / 127   ratio_code is -127 to 127

The square gives the root a wide range, and it is never zero. The first moment is kept as its ratio to the
root, so that a small root cannot magnify its error. Codes are rounded stochastically, because a step's decay
is far below their spacing.
"""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.distributed.shards import flattened_shard_rows, local_shard
from torchft.optim.adamw import PIECE_ELEMENTS, StochasticAdamW, adamw_update, store
from torchft.seeds import derive_seed

BLOCK = 64  # how many neighbours in a row share a scale
_STATE = ("ratio_codes", "ratio_scales", "root_codes", "root_scales")
_SMALLEST_SCALE = 1e-12  # the square of its smallest root is still an fp32 number


class AdamW8bit(StochasticAdamW):
    """AdamW whose moments for matrices are stored in 8 bits, as this module's docstring describes.

    Norms and biases keep plain moments. Their one dimension is sharded, so it cannot be cut in blocks.
    """

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        """Return zero codes, shaped like `weight`, and zero scales, one for each block of a row.

        A vector gets plain moments instead.
        """
        if weight.ndim < 2:
            return super().initial_state(weight)
        blocks = weight.detach()[..., ::BLOCK]  # only for its shape: an element for each block
        return {
            "step": torch.tensor(0),
            "ratio_codes": torch.zeros_like(weight, dtype=torch.int8),
            "ratio_scales": torch.zeros_like(blocks, dtype=torch.bfloat16),
            "root_codes": torch.zeros_like(weight, dtype=torch.uint8),
            "root_scales": torch.zeros_like(blocks, dtype=torch.bfloat16),
        }

    def _update(self, weights: dict[str, Tensor], group: dict[str, Any]) -> None:
        """Update the named `weights` of one group: matrices with 8-bit moments, vectors with plain."""
        super()._update({name: weight for name, weight in weights.items() if weight.ndim < 2}, group)
        for name, weight in weights.items():
            if weight.ndim >= 2:
                self._update_matrix(name, weight, group)

    def _update_matrix(self, name: str, weight: Tensor, group: dict[str, Any]) -> None:
        """Take an AdamW step on this rank's rows of one matrix: decode the moments, update, and encode."""
        assert weight.grad is not None
        state = self.state[weight]
        step = int(state["step"])
        width = weight.shape[-1]

        # The codes' noise for an element is its row's plus its column's, modulo 1. That is uniform, and the
        # same however the matrix is sharded.
        generator = torch.Generator(weight.device).manual_seed(derive_seed(self._seed, step, name))
        noise = torch.rand(prod(weight.shape[:-1]) + width, device=weight.device, generator=generator)
        own_rows = flattened_shard_rows(weight)
        own_row_noise = noise[own_rows.start : own_rows.stop, None]  # [rows, 1]
        column_noise = noise[-width:]  # [width]
        generator.manual_seed(self._shard_seed(name, weight))  # from here on, it rounds the weight to bf16

        sharded = [weight.grad, weight, *(state[key] for key in _STATE)]
        parts = [local_shard(tensor).flatten(0, -2) for tensor in sharded]  # each [rows, ...]
        rows_per_piece = max(PIECE_ELEMENTS // width, 1)
        pieces = zip(*(part.split(rows_per_piece) for part in [own_row_noise, *parts]), strict=True)
        for row_noise, grad, stored, *quantized in pieces:
            exact = stored.float()
            mean, square = _dequantize(*quantized)
            adamw_update(exact, grad.float(), mean, square, step, group)
            store(stored, exact, generator)
            _quantize(mean, square, (row_noise + column_noise).frac_(), *quantized)


def _dequantize(
    ratio_codes: Tensor, ratio_scales: Tensor, root_codes: Tensor, root_scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Decode the first and the second moment from codes [rows, width] and scales [rows, blocks].

    Both moments are returned as [rows, width] in fp32. The root codes hold the square root of the second
    moment, and the ratio codes the first moment divided by that root.
    """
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
    """Encode the first moment `mean` and the second moment `square` into the codes and scales, in place.

    The moments, the codes and `noise` are [rows, width], and the scales [rows, blocks]. `noise` is uniform in
    [0, 1), for stochastic rounding. The moments are used as scratch space. The root codes hold the square
    root of the second moment, and the ratio codes the first moment divided by that root.
    """
    root = _blocks(square).sqrt_()
    scales = _set_scales(root_scales, root)
    # A root is raised to what code 1 stands for before the ratio is taken. Raised afterwards, it would
    # magnify the first moment too.
    ratio = _blocks(mean).div_(root.clamp_(min=scales / 255**2))
    ratio.mul_(127 / _set_scales(ratio_scales, ratio.abs()))
    ratio_codes.copy_(_rows(ratio, noise).add_(noise).floor_())
    root.mul_(255**2 / scales).sqrt_()
    root_codes.copy_(_rows(root, noise).add_(noise).clamp_(min=1))  # the cast to uint8 rounds down


def _set_scales(scales: Tensor, sizes: Tensor) -> Tensor:
    """Set each of the bf16 `scales` [rows, blocks] to just above its block's largest magnitude.

    `sizes` are the magnitudes, [rows, blocks, block size]. Returns the scales as they were stored, as [rows,
    blocks, 1] in fp32.
    """
    # The margin is bf16's spacing, so that rounding the scale cannot bring it below the block's largest.
    scales.copy_(sizes.amax(-1).clamp_(min=_SMALLEST_SCALE).mul_(1 + 2**-7))
    return scales.float()[..., None]


def _blocks(rows: Tensor) -> Tensor:
    """Cut [rows, width] into [rows, blocks, block size]. A row's last block is padded with zeros."""
    size = min(BLOCK, rows.shape[1])
    padding = -rows.shape[1] % size
    return (F.pad(rows, (0, padding)) if padding else rows).unflatten(1, (-1, size))


def _rows(blocks: Tensor, like: Tensor) -> Tensor:
    """Join [rows, blocks, block size] into the shape of `like`, [rows, width], dropping the padding."""
    return blocks.flatten(1)[:, : like.shape[1]]
