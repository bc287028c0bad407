"""One transformer block, as two halves without attention's structure and a kernel between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchft.model.args import ModelArgs
from torchft.model.inputs import Gated, Normed, Unchanged
from torchft.model.projection import Projection, project
from torchft.model.rope import rotate


class Attention(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        width, kv_width = args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
        self.q_proj = Projection(args.dim, width, args.qkv_bias)
        self.k_proj = Projection(args.dim, kv_width, args.qkv_bias)
        self.v_proj = Projection(args.dim, kv_width, args.qkv_bias)
        self.o_proj = Projection(width, args.dim)
        self.q_norm = nn.RMSNorm(args.head_dim, args.norm_eps) if args.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(args.head_dim, args.norm_eps) if args.qk_norm else nn.Identity()


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.gate_proj = Projection(args.dim, args.ffn_dim)
        self.up_proj = Projection(args.dim, args.ffn_dim)
        self.down_proj = Projection(args.ffn_dim, args.dim)


@dataclass(frozen=True)
class BlockContext:
    """What a block needs to know of a micro-batch."""

    cos: Tensor
    sin: Tensor
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    seed: int
    rows: Tensor | None  # the only nodes whose output is wanted
    generating: bool  # a token at a time, which is not worth compiling for


class Block(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.self_attn = Attention(args)
        self.mlp = FeedForward(args)
        self.input_layernorm = nn.RMSNorm(args.dim, args.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(args.dim, args.norm_eps)
        self.head_dim, self.norm_eps = args.head_dim, args.norm_eps
        # Set by torchft.model.tuning. Neither changes a parameter's name.
        self.recompute = False
        self.halves: tuple[Callable, Callable] = (before_attention, after_attention)

    @property
    def early_projections(self) -> list[Projection]:
        return [self.self_attn.q_proj, self.self_attn.k_proj, self.self_attn.v_proj]

    @property
    def late_projections(self) -> list[Projection]:
        return [self.self_attn.o_proj, self.mlp.gate_proj, self.mlp.up_proj, self.mlp.down_proj]

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        if self.recompute:
            return checkpoint(self._compute, x, context, use_reentrant=False, preserve_rng_state=False)
        return self._compute(x, context)

    def _compute(self, x: Tensor, context: BlockContext) -> Tensor:
        before, after = (before_attention, after_attention) if context.generating else self.halves
        masks = [projection.dropout_mask(len(x), context.seed) for projection in self.early_projections]
        attended = context.attend(*before(self, x, context.cos, context.sin, *masks)).flatten(1)
        if context.rows is not None:
            x, attended = x.index_select(0, context.rows), attended.index_select(0, context.rows)
        masks = [projection.dropout_mask(len(x), context.seed) for projection in self.late_projections]
        return after(self, x, attended, *masks)


def before_attention(
    block: Block, x: Tensor, cos: Tensor, sin: Tensor, *masks: Tensor | None
) -> tuple[Tensor, ...]:
    """Queries, keys and values."""
    normed = partial(Normed, eps=block.norm_eps)
    outputs = project(block.early_projections, masks, normed, x, block.input_layernorm.weight)
    q, k, v = (y.unflatten(1, (-1, block.head_dim)) for y in outputs)
    return rotate(block.self_attn.q_norm(q), cos, sin), rotate(block.self_attn.k_norm(k), cos, sin), v


def after_attention(block: Block, x: Tensor, attended: Tensor, *masks: Tensor | None) -> Tensor:
    """The attention's output projection and the feed-forward layer, each added to `x`."""
    projections, normed = block.late_projections, partial(Normed, eps=block.norm_eps)
    x = x + project(projections[:1], masks[:1], Unchanged, attended)[0]
    gate, up = project(projections[1:3], masks[1:3], normed, x, block.post_attention_layernorm.weight)
    return x + project(projections[3:], masks[3:], Gated, gate, up)[0]
