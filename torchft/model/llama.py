"""Llama over flat, unpadded tokens, with Hugging Face's parameter names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchft.errors import UserError
from torchft.model.args import ModelArgs
from torchft.model.attention import Kernel, cpu_attention, plain_attention
from torchft.model.batch import MicroBatch, plain_batch
from torchft.model.block import Block, BlockContext
from torchft.model.flops import count_flops
from torchft.model.head import Head
from torchft.model.rope import rotation


class Decoder(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab_size, args.dim)
        self.layers = nn.ModuleList(Block(args) for _ in range(args.n_layers))
        self.norm = nn.RMSNorm(args.dim, args.norm_eps)


class Llama(nn.Module):
    """It computes in the dtype of its parameters, and has no buffers."""

    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.model = Decoder(args)
        self.lm_head = nn.Linear(args.dim, args.vocab_size, bias=False)
        self._tie()
        self.attention: Kernel | None = None  # None: one that needs no check. See tuning.choose_attention.

    def _tie(self) -> None:
        if self.args.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Allocate the weights. Unlike torch's, this leaves tied ones tied."""
        super().to_empty(device=device, recurse=recurse)
        self._tie()
        return self

    @property
    def blocks(self) -> list[Block]:
        return [block for block in self.model.layers if isinstance(block, Block)]

    def forward(
        self,
        batch: MicroBatch,
        objective: Callable[[MicroBatch, Head], Any] | None = None,
        caches: Sequence[Callable[[Tensor, Tensor, Tensor], Tensor]] | None = None,
    ) -> Any:
        """What `objective(batch, head)` returns, or without one the logits at the targets.

        The objective runs in here because FSDP gathers the head's weight for this call only.
        In generation, each block's cache takes the place of the attention kernel.
        """
        self.args.check_length(max(batch.paths.lengths))
        x = self.model.embed_tokens(batch.tokens)
        cos, sin = rotation(self.args, batch.positions)
        kernel = self.attention or (cpu_attention if x.is_cpu else plain_attention)
        for index, block in enumerate(self.model.layers):
            attend = caches[index] if caches else partial(kernel, paths=batch.paths)
            rows = batch.row_nodes if index == self.args.n_layers - 1 else None
            x = block(x, BlockContext(cos, sin, attend, batch.seed, rows, generating=bool(caches)))
        head = Head(self.model.norm(x), self.lm_head.weight, batch)
        return objective(batch, head) if objective else head.logits()

    def logits(self, tokens: Tensor | Sequence[int]) -> Tensor:
        """The fp32 logits, [len(tokens), vocabulary], of one sequence."""
        tokens = torch.as_tensor(tokens)
        if tokens.ndim != 1 or not len(tokens):
            raise UserError(
                f"logits takes the ids of one sequence, and these have the shape {list(tokens.shape)}"
            )
        return self(plain_batch(tokens).to(self.lm_head.weight.device))

    def flops(self, batch: MicroBatch) -> int:
        """The arithmetic of the products in a forward and backward pass, without any recomputation."""
        return count_flops(self.args, self.model.embed_tokens, self.blocks, self.lm_head, batch)
