"""Activation checkpointing for long sequences: a block's token-wise parts run a tile of tokens at a time.

torch's `checkpoint` brings back all of a block's activations at once. Here only attention's own operands ever
have the length of the micro-batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from torchft.model.attention import Kept
from torchft.model.head import even_slices
from torchft.model.linear import Linear

# Matmuls gain nothing from more tokens than these.
LARGEST_TILE = {"cpu": 1024, "cuda": 16384}

Index = slice | Tensor
Mix = Callable[[Sequence[Tensor], Kept], Tensor]
Recompute = Literal["none", "selective", "full"]


def recomputed_indices(mode: Recompute, blocks: int) -> range:
    return {"none": range(0), "selective": range(0, blocks, 2), "full": range(blocks)}[mode]


def tile_size(micro_batch_tokens: int | None, device_type: str) -> int:
    """A recomputed block takes a micro-batch that is over its budget in tiles of the budget."""
    return min(micro_batch_tokens or LARGEST_TILE[device_type], LARGEST_TILE[device_type])


@dataclass(frozen=True)
class Tiled:
    """A function that works token by token: `function(index, *inputs[index])` gives some tensors' rows."""

    function: Callable[..., Sequence[Tensor]]
    module: nn.Module  # which has its weights
    tile_tokens: int
    layers: Sequence[Linear] = ()  # those that it runs, for their dropout masks
    seed: int = 0
    rows: Tensor | None = None  # the only rows of the inputs that it is run on
    with_grad: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Differentiable. With several tiles it keeps `x` alone, and runs again in backward."""
        if len(x) > self.tile_tokens:
            return _InTiles.apply(self, x, *self.weights)
        with self._tiles(x) as tiles:
            return self.function(next(tiles)[1], x)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        # Gradients stay on, for the same dropout and compiled graphs as in backward, but nothing is saved.
        with self._tiles(inputs[0]) as tiles, saved_tensors_hooks(lambda _: None, lambda _: None):  # type: ignore[arg-type,return-value]
            for tile, index in tiles:
                parts = [part.detach() for part in self.function(index, *self._leaves(inputs, index))]
                outputs = outputs or [x.new_empty(self._count(inputs[0]), *x.shape[1:]) for x in parts]
                for output, part in zip(outputs, parts, strict=True):
                    output[tile] = part
        return tuple(outputs)

    def backward(self, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
        """The gradients of the inputs, and of the weights: None for those that it does not use."""
        weights = self.weights
        input_grads = [torch.zeros_like(x) for x in inputs]
        totals: list[Any] = [None] * len(weights)
        with self._tiles(inputs[0]) as tiles:
            for tile, index in tiles:
                leaves = self._leaves(inputs, index)
                found = torch.autograd.grad(
                    self.function(index, *leaves),
                    [*weights, *leaves],
                    [grad[tile] for grad in grads],
                    allow_unused=True,
                )
                for total, part in zip(input_grads, found[len(weights) :], strict=True):
                    total[index] = part
                totals = list(map(_add_in_fp32, totals, found))
                del found
        return input_grads, [x if x is None else x.to(w.dtype) for x, w in zip(totals, weights, strict=True)]

    def _count(self, x: Tensor) -> int:
        return len(x if self.rows is None else self.rows)

    def _leaves(self, inputs: Sequence[Tensor], index: Index) -> list[Tensor]:
        return [x.detach()[index].detach().requires_grad_(self.with_grad) for x in inputs]

    @contextmanager
    def _tiles(self, x: Tensor) -> Iterator[Iterator[tuple[slice, Index]]]:
        """Each tile's rows of the outputs and of the inputs. Masks are drawn whole, as without tiles."""

        def tiles() -> Iterator[tuple[slice, Index]]:
            for tile in even_slices(self._count(x), self.tile_tokens):
                for layer, mask in zip(self.layers, masks, strict=True):
                    layer.tile_mask = None if mask is None else mask[tile]
                yield tile, tile if self.rows is None else self.rows[tile]

        with torch.set_grad_enabled(self.with_grad):
            masks = [layer.dropout_mask(self._count(x), self.seed) for layer in self.layers]
            try:
                yield tiles()
            finally:
                for layer in self.layers:
                    layer.tile_mask = None


def _add_in_fp32(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if part is None:
        return total
    return part.to(torch.float32, copy=True) if total is None else total.add_(part)


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiled: Tiled, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.tiled = tiled
        ctx.save_for_backward(x)
        return tiled.forward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input_grads, weight_grads = ctx.tiled.backward(ctx.saved_tensors, grads)
        return None, *input_grads, *weight_grads


def recomputed_block(x: Tensor, before: Tiled, mix: Mix, after: Tiled, keep_attention: bool) -> Tensor:
    """Compute `after(x, mix(before(x)))`, and keep only `x` for backward, which computes the rest again.

    With `keep_attention`, whatever `mix` leaves in its second argument is kept too. `before` and `after`
    both have the whole block as their module, so any of the three may use any of its weights.
    """
    return _RecomputedBlock.apply((before, mix, after), keep_attention, x, *before.weights)


class _RecomputedBlock(torch.autograd.Function):
    """The autograd node of `recomputed_block`. The weights are inputs so that they get their gradients."""

    @staticmethod
    def forward(ctx: Any, stages: tuple, keep_attention: bool, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.stages = stages
        before, mix, after = stages
        kept: list[Tensor] = []
        mixed = mix(before.forward(x), kept if keep_attention else None)
        ctx.save_for_backward(x, *kept)
        (output,) = after.forward(x, mixed)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        before, mix, after = ctx.stages
        del ctx.stages  # or the loss would hold their tables through the next micro-batch's forward
        x, *kept = ctx.saved_tensors
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            mixed = mix(before(x), kept)
        (grad_x, grad_mixed), from_after = after.backward([x, mixed], [grad])
        through_mixer, *from_before = torch.autograd.grad(
            mixed, [x, *before.weights], grad_mixed, allow_unused=True
        )
        return None, None, grad_x.add_(through_mixer), *map(_add_optional, from_before, from_after)


def _add_optional(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second
