"""Llama over flat, unpadded tokens, with Hugging Face's parameter names.

These modules are the whole definition of the model. The other families are Llamas with some of the switches
in `ModelArgs` turned. `Kernels` may replace some parts with faster ones that compute the same: attention,
a block, the loss, and generation's cache and passes.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchft.errors import UserError
from torchft.model.args import ModelArgs
from torchft.model.attention import Attend, Kept, plain_attention
from torchft.model.batch import MicroBatch, Paths, plain_batch
from torchft.model.flops import count_flops
from torchft.model.head import Head, LossKernel
from torchft.model.kv_cache import KVCache
from torchft.model.layers import activate, make_norm
from torchft.model.linear import Linear, linears, seeded_dropout
from torchft.model.moe import MoE, forget_routes
from torchft.model.offload import HostOffload, from_host
from torchft.model.recompute import (
    Index,
    Recomputation,
    Recompute,
    Tiled,
    recomputed_block,
    recomputed_indices,
)
from torchft.model.rope import query_scale, rotate, rotation
from torchft.model.token_rows import HeadWithRows
from torchft.torch_private import has_global_hooks

CutPass = Callable[[Callable[[], None]], Tensor]  # a pass that calls its argument between its pieces
Replay = Callable[[], None]


class GraphRecorder(Protocol):
    def record(self, forward: CutPass) -> tuple[list[Replay], Tensor]:
        """The replay of each piece, and the tensor in which they leave the result, if all run in order.

        `forward` must be safe to run twice. A replay reads the same memory as it did.
        """


class AttentionKernel(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None = None, kept: Kept = None
    ) -> Tensor: ...


class BlockKernel(Protocol):
    """`Block`'s methods of the same names. Calling it is `compute`."""

    def __call__(self, block: "Block", x: Tensor, context: "Context") -> Tensor: ...

    def before_attention(self, block: "Block", x: Tensor, context: "Context") -> Sequence[Tensor]: ...

    def after_attention(self, block: "Block", x: Tensor, attended: Tensor, context: "Context") -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    """The defaults are plain PyTorch. `kernels/startup_check.py` checks faster kernels against them."""

    attention: AttentionKernel = plain_attention
    block: BlockKernel | None = None
    loss: LossKernel | None = None
    cache: type[KVCache] = KVCache  # with its attention, for generation
    graph: Callable[[], GraphRecorder] | None = None  # for decoding


@dataclass(frozen=True)
class Context:
    """What a block needs to know of a micro-batch."""

    cos: Tensor
    sin: Tensor
    attend: Attend
    query_scale: Tensor | None = None
    seed: int = 0  # of the dropout masks
    rows: Tensor | None = None  # in the last block: the only nodes whose output is wanted
    generating: bool = False
    offload: HostOffload | None = None

    def of_nodes(self, nodes: Index) -> Self:
        scale = None if self.query_scale is None else self.query_scale[nodes]
        return replace(self, cos=self.cos[nodes], sin=self.sin[nodes], query_scale=scale)


class Attention(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        width, kv_width = args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
        if args.fused_projections:
            self.qkv_proj = Linear(args.dim, width + 2 * kv_width, args.qkv_bias)
        else:
            self.q_proj = Linear(args.dim, width, args.qkv_bias)
            self.k_proj = Linear(args.dim, kv_width, args.qkv_bias)
            self.v_proj = Linear(args.dim, kv_width, args.qkv_bias)
        self.o_proj = Linear(width, args.dim, args.output_bias)
        self.q_norm = make_norm(args, width if args.qk_norm_across_heads else args.head_dim, args.qk_norm)
        self.k_norm = make_norm(args, kv_width if args.qk_norm_across_heads else args.head_dim, args.qk_norm)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.o_proj(context.attend(*self.project(x, context)).flatten(1))

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values."""
        args, heads = self.args, (-1, self.args.head_dim)
        if args.fused_projections:
            q, k, v = self.qkv_proj(x).split(args.qkv_widths, 1)
        else:
            q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if args.qk_norm_across_heads:
            q, k = self.q_norm(q).unflatten(1, heads), self.k_norm(k).unflatten(1, heads)
        else:
            q, k = self.q_norm(q.unflatten(1, heads)), self.k_norm(k.unflatten(1, heads))
        q = rotate(q, context.cos, context.sin, context.query_scale)
        return q, rotate(k, context.cos, context.sin), v.unflatten(1, heads)


class MLP(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        if args.fused_projections:
            self.gate_up_proj = Linear(args.dim, 2 * args.ffn_dim, args.mlp_bias)
        else:
            self.gate_proj = Linear(args.dim, args.ffn_dim, args.mlp_bias)
            self.up_proj = Linear(args.dim, args.ffn_dim, args.mlp_bias)
        self.down_proj = Linear(args.ffn_dim, args.dim, args.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.args.fused_projections:
            gate, up = self.gate_up_proj(x).chunk(2, 1)
        else:
            gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(activate(gate, self.args.activation) * up)


class Block(nn.Module):
    def __init__(self, args: ModelArgs, layer: int = 0):
        super().__init__()
        self.args = args
        self.self_attn = Attention(args)
        self.mlp = MoE(args) if args.has_experts(layer) else MLP(args)
        self.input_layernorm = make_norm(args, args.dim, args.pre_norm)
        self.post_attention_layernorm = make_norm(args, args.dim)
        if args.post_norm:
            self.pre_feedforward_layernorm = make_norm(args, args.dim, args.pre_norm)
            self.post_feedforward_layernorm = make_norm(args, args.dim)
        self.recompute: Recomputation | None = None
        self._original_parts = self._parts()

    def compute(self, x: Tensor, context: Context) -> Tensor:
        with seeded_dropout(self, context.seed, context.rows):
            x = self._add_updates(x, self.self_attn(self.input_layernorm(x), context))
        return x if context.rows is None else x.index_select(0, context.rows)

    def _add_updates(self, x: Tensor, from_attention: Tensor) -> Tensor:
        scale = self.args.residual_scale
        if not self.args.post_norm:
            x = x.add(from_attention, alpha=scale)
            return x.add(self.mlp(self.post_attention_layernorm(x)), alpha=scale)
        # Here post_attention_layernorm is on attention's output.
        x = x.add(self.post_attention_layernorm(from_attention), alpha=scale)
        return x.add(
            self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))), alpha=scale
        )

    def before_attention(self, x: Tensor, context: Context) -> Sequence[Tensor]:
        """With `after_attention`, the parts of `compute` that work token by token."""
        return self.self_attn.project(self.input_layernorm(x), context)

    def after_attention(self, x: Tensor, attended: Tensor, context: Context) -> Tensor:
        return self._add_updates(x, self.self_attn.o_proj(attended.flatten(1)))

    def forward(self, x: Tensor, context: Context, kernel: BlockKernel | None = None) -> Tensor:
        """Fused and in tiles where that is set, unless it would skip a hook or a user's module."""
        forget_routes(part for part, _ in self._original_parts)
        customized, recompute = self._is_customized(), self.recompute
        compute = kernel if kernel and not customized else type(self).compute
        if recompute is None or context.generating:
            return compute(self, x, context)
        with context.offload.saving() if context.offload else nullcontext():
            if not customized and (len(x) > recompute.tile_tokens or recompute.keep_attention):
                return self._in_tiles(x, context, kernel, recompute)
            # Only user code draws from the global RNG, so the fused kernel need not preserve its state.
            return checkpoint(
                compute, self, x, context, use_reentrant=False, preserve_rng_state=compute is not kernel
            )

    def _in_tiles(
        self, x: Tensor, context: Context, kernel: BlockKernel | None, how: Recomputation
    ) -> Tensor:
        stages = kernel or type(self)
        *qkv, o_proj = linears(self.self_attn)

        def before(nodes: Index, x: Tensor) -> Sequence[Tensor]:
            return stages.before_attention(self, x, context.of_nodes(nodes))

        def after(nodes: Index, x: Tensor, attended: Tensor) -> Sequence[Tensor]:
            return [stages.after_attention(self, x, attended, context)]

        return recomputed_block(
            x,
            Tiled(before, self, how.tile_tokens, qkv, context.seed),
            context.attend,
            Tiled(after, self, how.tile_tokens, [o_proj, *linears(self.mlp)], context.seed, context.rows),
            how.keep_attention,
        )

    def _parts(self) -> list[tuple[nn.Module, type]]:
        return [(part, type(part)) for part in self.modules() if part is not self]

    def _is_customized(self) -> bool:
        parts = self._parts()
        return parts != self._original_parts or any(_has_hooks(part) for part, _ in parts)


class Decoder(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.embed_tokens = nn.Embedding(args.vocab_size, args.dim, args.padding_id)
        self.layers = nn.ModuleList(Block(args, layer) for layer in range(args.n_layers))
        self.norm = make_norm(args, args.dim)
        self.recompute: Recomputation | None = None
        self.embedding_on_host = False

    def forward(self, batch: MicroBatch, kernels: Kernels, caches: Sequence[Attend] | None = None) -> Tensor:
        """The final hidden state of each of the batch's rows. `caches` are KV caches, for generation."""
        args = self.args
        x = _scaled(self._embed(batch), args.embedding_scale)
        offload = HostOffload() if self.recompute and self.recompute.offload else None
        scale, tables = query_scale(args, batch.positions), {}
        for index, block in enumerate(self.layers):
            if (rope := args.rope(index)) not in tables:
                tables[rope] = rotation(args, batch.positions, index, batch.lengths)
            window = args.window(index)
            attend = caches[index] if caches else partial(kernels.attention, paths=batch.paths, window=window)
            rows = batch.row_nodes if index == len(self.layers) - 1 else None
            context = Context(*tables[rope], attend, scale, batch.seed, rows, bool(caches), offload)
            x = block(x, context, kernels.block)
        if self.recompute and isinstance(self.norm, nn.RMSNorm) and not _has_hooks(self.norm):
            return Tiled(lambda _, x: [self.norm(x)], self.norm, self.recompute.tile_tokens)(x)[0]
        return self.norm(x)

    def _embed(self, batch: MicroBatch) -> Tensor:
        if not self.embedding_on_host:
            return self.embed_tokens(batch.tokens)
        tokens = batch.tokens.cpu() if batch.host_tokens is None else batch.host_tokens
        return from_host(self.embed_tokens(tokens), batch.tokens.device)


class Llama(nn.Module):
    """It computes in the dtype of its parameters, and has no buffers."""

    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.model = Decoder(args)
        self.lm_head = nn.Linear(args.dim, args.vocab_size, bias=False)
        self.kernels = Kernels()
        self.compute_device: torch.device | None = None  # set only when some weights are kept on the host
        self._tie()

    def forward(
        self,
        batch: MicroBatch,
        objective: Callable[[MicroBatch, Head], Any] | None = None,
        caches: Sequence[Attend] | None = None,
    ) -> Any:
        """What `objective(batch, head)` returns, or without one the logits at the targets.

        The objective runs in here because FSDP gathers the head's weight for this call only.
        """
        if part := batch.context_slice:
            kernels = replace(self.kernels, attention=partial(part.attend, self.kernels.attention))
            head = part.whole_head(self.head(self.model(part.batch, kernels, caches), part.batch))
        else:
            head = self.head(self.model(batch, self.kernels, caches), batch)
        return objective(batch, head) if objective else head.logits()

    def head(self, hidden: Tensor, batch: MicroBatch) -> Head:
        """The output layer on the decoder's result. It is for use where no FSDP hook has to gather it."""
        hidden = _scaled(hidden, self.args.logit_scale)
        is_linear = type(self.lm_head) in (nn.Linear, HeadWithRows) and self.lm_head.bias is None
        fusable = is_linear and not _has_hooks(self.lm_head)
        return Head(hidden, self.lm_head, batch, self.kernels.loss if fusable else None)

    def logits(self, tokens: Tensor | Sequence[int]) -> Tensor:
        """The fp32 logits, [len(tokens), vocabulary], of one sequence."""
        tokens = torch.as_tensor(tokens)
        if tokens.ndim != 1 or not len(tokens):
            raise UserError(
                f"logits takes the ids of one sequence, and these have the shape {list(tokens.shape)}"
            )
        return self(plain_batch(tokens).to(self.compute_device or next(self.parameters()).device))

    def flops(self, batch: MicroBatch) -> int:
        """The matmul FLOPs of a forward and backward pass, not counting recomputation."""
        return count_flops(self.args, self.model.embed_tokens, self.blocks, self.lm_head, batch)

    @property
    def blocks(self) -> list[Block]:
        return [block for block in self.model.layers.modules() if isinstance(block, Block)]

    def is_customized(self) -> bool:
        """Whether a forward pass runs hooks or a user's modules."""
        return any(
            _has_hooks(part) or not type(part).__module__.startswith(("torch.", "torchft."))
            for part in self.modules()
        )

    def set_recompute(self, mode: Recompute, how: Recomputation | None = None) -> None:
        """Set activation checkpointing: for no block, every second block, or all blocks."""
        self.model.recompute = None if mode == "none" else how or Recomputation()
        recomputed = recomputed_indices(mode, len(self.blocks))
        for index, block in enumerate(self.blocks):
            block.recompute = self.model.recompute if index in recomputed else None

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Allocate the weights. Unlike torch's, this leaves tied ones tied."""
        super().to_empty(device=device, recurse=recurse)
        self._tie()
        if self.model.embedding_on_host:
            self.model.embed_tokens.to_empty(device="cpu", recurse=False)  # rows that train stay
        return self

    def _tie(self) -> None:
        if self.args.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _has_hooks(module: nn.Module) -> bool:
    """Whether calling it would run anything but its class's `forward`."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or has_global_hooks()
        or "forward" in vars(module)
    )
