"""Activation checkpointing for long sequences: a block's token-wise parts run a tile of tokens at a time.

torch's `checkpoint` brings back all of a block's activations at once. Here only the mixer's own operands ever
have the length of the micro-batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from torchft.model.adapter_call import ADAPTER_ON, AdapterCall
from torchft.model.attention import Kept
from torchft.model.head import even_slices
from torchft.model.linear import Linear, draw_masks
from torchft.model.links import BlockOutput, Links

# Matmuls gain nothing from more tokens than these.
LARGEST_TILE = {"cpu": 1024, "cuda": 16384}

Index = slice | Tensor
Mix = Callable[[Sequence[Tensor], Kept], Tensor]
Recompute = Literal["none", "selective", "full"]


def recomputed_indices(mode: Recompute, blocks: int) -> range:
    """List which of a model's `blocks` are recomputed: none, every second one, or all."""
    return {"none": range(0), "selective": range(0, blocks, 2), "full": range(blocks)}[mode]


def tile_size(micro_batch_tokens: int | None, device_type: str) -> int:
    """Choose a tile's size. A micro-batch that is over its token budget runs in tiles of the budget."""
    return min(micro_batch_tokens or LARGEST_TILE[device_type], LARGEST_TILE[device_type])


class Tile(NamedTuple):
    """One tile of the tokens that a `Tiled` function runs on."""

    output_rows: slice
    input_rows: Index  # the same, unless only some rows of the inputs are wanted
    adapter: AdapterCall  # with this tile's part of each dropout mask


@dataclass(frozen=True)
class Tiled:
    """Runs a function that works token by token on one tile of tokens at a time, forward and backward.

    `function(tile, *inputs)` is given a `Tile` and that tile's rows of each input. It returns that tile's
    rows of each output.
    """

    function: Callable[..., Sequence[Tensor]]
    module: nn.Module  # which has the function's weights
    tile_tokens: int
    layers: Sequence[Linear] = ()  # those that the function runs, for their dropout masks
    adapter: AdapterCall = ADAPTER_ON
    rows: Tensor | None = None  # the only rows of the inputs that the function is run on
    with_grad: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Run the function under autograd. With several tiles it keeps only `x`, and runs again later.

        A tile is a slice of at most `tile_tokens` of the rows of `x`. Backward then holds one tile's
        activations at a time.
        """
        if len(x) > self.tile_tokens:
            return _InTiles.apply(self, x, *self.weights)
        with torch.set_grad_enabled(self.with_grad):
            (tile,) = self._tiles(x)
            return self.function(tile, x)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the function on one tile (a slice of the tokens) at a time, and put the outputs together.

        Nothing is saved for backward, which runs each tile again.
        """
        outputs: list[Tensor] = []
        # Gradients stay on, for the same dropout and compiled graphs as in backward, but nothing is saved.
        discard_saved = saved_tensors_hooks(lambda _: None, lambda _: None)  # type: ignore[arg-type,return-value]
        with torch.set_grad_enabled(self.with_grad), discard_saved:
            for tile in self._tiles(inputs[0]):
                parts = [part.detach() for part in self.function(tile, *self._leaves(inputs, tile))]
                if not outputs:
                    outputs = [part.new_empty(self._count(inputs[0]), *part.shape[1:]) for part in parts]
                for output, part in zip(outputs, parts, strict=True):
                    output[tile.output_rows] = part
        return tuple(outputs)

    def backward(self, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
        """Run each tile again, for the gradients of the inputs and of the weights: None for an unused one.

        A tile is a slice of the tokens, so only that slice's activations exist at a time. `grads` are the
        outputs' gradients.
        """
        weights = self.weights
        input_grads = [torch.zeros_like(x) for x in inputs]
        totals: list[Any] = [None] * len(weights)
        with torch.set_grad_enabled(self.with_grad):
            for tile in self._tiles(inputs[0]):
                leaves = self._leaves(inputs, tile)
                tile_grads = [grad[tile.output_rows] for grad in grads]
                found = _gradients(self.function(tile, *leaves), tile_grads, [*weights, *leaves])
                for total, part in zip(input_grads, found[len(weights) :], strict=True):
                    total[tile.input_rows] = part
                totals = list(map(_add_in_fp32, totals, found))
                del found
        return input_grads, [x if x is None else x.to(w.dtype) for x, w in zip(totals, weights, strict=True)]

    def _count(self, x: Tensor) -> int:
        """Count the rows of an input that the function is run on."""
        return len(x if self.rows is None else self.rows)

    def _leaves(self, inputs: Sequence[Tensor], tile: Tile) -> list[Tensor]:
        """Cut a tile's rows out of the inputs, as the leaves of a graph of the tile's own."""
        return [x.detach()[tile.input_rows].detach().requires_grad_(self.with_grad) for x in inputs]

    def _tiles(self, x: Tensor) -> Iterator[Tile]:
        """Cut an input's rows into tiles. Dropout masks are drawn whole, so that tiles do not change them."""
        masks = draw_masks(self.layers, self._count(x), self.adapter)
        for part in even_slices(self._count(x), self.tile_tokens):
            adapter = replace(self.adapter, masks={name: mask[part] for name, mask in masks.items()})
            yield Tile(part, part if self.rows is None else self.rows[part], adapter)


def _gradients(outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: list[Tensor]) -> Sequence[Any]:
    """Compute the gradients of `inputs` from those of `outputs`, of which some may be constants."""
    varying = [index for index, output in enumerate(outputs) if output.requires_grad]
    return torch.autograd.grad(
        [outputs[index] for index in varying], inputs, [grads[index] for index in varying], allow_unused=True
    )


def _add_in_fp32(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """Add one tile's gradient of a weight to the fp32 sum so far. Either may be missing."""
    if part is None:
        return total
    return part.to(torch.float32, copy=True) if total is None else total.add_(part)


class _InTiles(torch.autograd.Function):
    """The autograd node of a `Tiled` function. The weights are inputs so that they get their gradients."""

    @staticmethod
    def forward(ctx: Any, tiled: Tiled, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.tiled = tiled
        ctx.save_for_backward(x)
        return tiled.forward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input_grads, weight_grads = ctx.tiled.backward(ctx.saved_tensors, grads)
        return None, *input_grads, *weight_grads


def recomputed_block(
    x: Tensor, before: Tiled, mix: Mix, after: Tiled, keep_attention: bool, links: Links
) -> BlockOutput:
    """Compute `after(x, mix(before(x)))`, and keep only `x` for backward, which computes the rest again.

    With `keep_attention`, whatever `mix` leaves in its second argument is kept too. `before` and `after`
    both have the whole block as their module, so any of the three may use any of its weights. Only `x`,
    those weights and the tensors of `links` get gradients. `mix` is given the borrowed tensors after the
    results of `before`, and `after` is given the further inputs after `x` and the result of `mix`.
    """
    linked = [*links.borrowed, *links.inputs]
    outputs = _RecomputedBlock.apply((before, mix, after, links), keep_attention, x, *linked, *before.weights)
    return outputs if links.lends else outputs[0]


class _RecomputedBlock(torch.autograd.Function):
    """The autograd node of `recomputed_block`. Links and weights are inputs so that they get their gradients.

    The links are not saved tensors, since an offload would then copy a lent one for each of its borrowers.
    """

    @staticmethod
    def forward(
        ctx: Any, stages: tuple, keep_attention: bool, x: Tensor, *others: Tensor
    ) -> tuple[Tensor, ...]:
        """Run a block's stages before, in and after attention (`mix`), and save only its input `x`.

        With `keep_attention`, `mix` leaves its results in `kept`, which is saved too, so that backward need
        not compute attention again. The results are the block's output, and then whatever it lends.
        """
        ctx.stages = stages
        before, mix, after, links = stages
        kept: list[Tensor] = []
        projected = before.forward(x)
        mixed = mix([*projected, *links.borrowed], kept if keep_attention else None)
        lent = links.lent(projected)
        del projected  # before the next stage allocates
        ctx.save_for_backward(x, *kept)
        return *after.forward(x, mixed, *links.inputs), *lent

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *lent_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Run the block's stages again from the saved input, and return the gradients of all inputs."""
        before, mix, after, links = ctx.stages
        del ctx.stages  # or the loss would hold their tables through the next micro-batch's forward
        x, *kept = ctx.saved_tensors
        x = x.detach().requires_grad_()
        borrowed = [each.detach().requires_grad_() for each in links.borrowed]
        with torch.enable_grad():
            projected = before(x)
            mixed = mix([*projected, *borrowed], kept)
        lent = links.lent(projected)
        del projected  # so that autograd can free each operand once it is done with it
        (grad_x, grad_mixed, *input_grads), from_after = after.backward([x, mixed, *links.inputs], [grad])
        through_mixer, *others = torch.autograd.grad(
            [mixed, *lent], [x, *borrowed, *before.weights], [grad_mixed, *lent_grads], allow_unused=True
        )
        borrowed_grads = others[: len(borrowed)]
        weight_grads = map(_add_optional, others[len(borrowed) :], from_after)
        return None, None, grad_x.add_(through_mixer), *borrowed_grads, *input_grads, *weight_grads


def _add_optional(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Add two gradients, either of which may be missing."""
    if first is None or second is None:
        return second if first is None else first
    return first + second
