"""`Block.compute`, with each norm and SwiGLU fused into the linear layers that read it.

Attention's shapes change with every micro-batch, so it stays outside the compiled code. What comes before it
is one graph and what comes after it another, for all blocks and all token counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchft.kernels.compile import call_compiled
from torchft.kernels.fused_experts import FusedExperts, Groups, LoopedMM
from torchft.kernels.fused_linear import GATES, Identity, Input, Layer, RMSNorm, fused_linears
from torchft.kernels.joined_linear import Joined, can_join, join, join_frozen, joined_linears
from torchft.model.layers import ZeroCenteredRMSNorm
from torchft.model.linear import Linear, linears
from torchft.model.moe import MoE
from torchft.model.rope import rotate
from torchft.model.transformer import Block, Context

Projections = list[Layer] | Joined  # the linear layers that read one input


def layers_by_input(block: Block) -> list[list[Linear]]:
    """List a block's linear layers by their input: attention's two groups, and then a dense MLP's two."""
    *qkv, o_proj = linears(block.self_attn)
    if isinstance(block.mlp, MoE):
        return [qkv, [o_proj]]
    *gate_up, down_proj = linears(block.mlp)
    return [qkv, [o_proj], gate_up, [down_proj]]


class Norm(NamedTuple):
    """An `nn.RMSNorm` as plain values."""

    weight: Tensor
    eps: Any
    zero_centered: bool

    @staticmethod
    def of(module: nn.Module) -> "Norm | None":
        if not isinstance(module, nn.RMSNorm):
            return None
        return Norm(module.weight, module.eps, isinstance(module, ZeroCenteredRMSNorm))


@dataclass(frozen=True)
class FusedBlock:
    compiled: bool = False
    fold_lora: bool = False  # fold LoRA into the base matmul: see fused_linears
    groups: Callable[[Tensor], Groups] = LoopedMM  # the experts' matmuls
    join_weights: bool = False  # keep frozen layers that share an input as one matrix: see joined_linear

    def __call__(self, block: Block, x: Tensor, context: Context) -> Tensor:
        # Generation runs one token at a time, which is not worth compiling or copying a weight for.
        kernel = replace(self, compiled=False, fold_lora=False) if context.generating else self
        if kernel.compiled and torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_()  # or, with LoRA, the first block would compile separately
        attended = context.attend(*kernel.before_attention(block, x, context))
        if context.rows is not None:
            x, attended = x.index_select(0, context.rows), attended.index_select(0, context.rows)
        return kernel.after_attention(block, x, attended, context)

    def before_attention(self, block: Block, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        args, attention = block.args, block.self_attn
        return self._run(
            before_attention,
            [x, context.cos, context.sin, context.query_scale],
            [self._projections(layers_by_input(block)[0], x, context)],
            [Norm.of(norm) for norm in (block.input_layernorm, attention.q_norm, attention.k_norm)],
            args.head_dim,
            args.qkv_widths,
        )

    def after_attention(self, block: Block, x: Tensor, attended: Tensor, context: Context) -> Tensor:
        args, attended = block.args, attended.flatten(1).contiguous()
        layers = [self._projections(group, x, context) for group in layers_by_input(block)[1:]]
        norms = [None, Norm.of(block.post_attention_layernorm), None]
        if isinstance(block.mlp, MoE):
            x, normed = self._run(before_experts, [x, attended], layers, norms[1])
            experts = FusedExperts(self.groups, self.compiled)
            return x + experts(block.mlp.experts, normed, *block.mlp.route(normed))
        if args.post_norm:
            norms = [
                norms[1],
                *map(Norm.of, (block.pre_feedforward_layernorm, block.post_feedforward_layernorm)),
            ]
        return self._run(after_attention, [x, attended], layers, norms, args.activation, args.residual_scale)

    def prepare(self, blocks: Sequence[Block]) -> None:
        """Join the frozen weights now, and not in the middle of the first pass."""
        for block in blocks if self.join_weights else ():
            for layers in filter(can_join, layers_by_input(block)):
                join_frozen(layers)
            torch.cuda.empty_cache()  # or the allocator would come to hold the weights' old places too

    def _projections(self, layers: list[Linear], x: Tensor, context: Context) -> Projections:
        if self.join_weights and can_join(layers):
            return join(layers, self.compiled)
        return [Layer.of(linear, len(x), context.seed) for linear in layers]

    def _run(self, function: Callable, inputs: list, layers: list[Projections], *others: Any) -> Any:
        args = *inputs, layers, *others, self.fold_lora
        if not self.compiled:
            return function(*args)
        masks = [layer.mask for group in layers if not isinstance(group, Joined) for layer in group]
        return call_compiled(function, *args, varying=[*inputs, *masks])


def before_attention(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_scale: Tensor | None,
    layers: list[Projections],
    norms: list[Norm | None],
    head_dim: int,
    widths: list[int],
    fold_lora: bool,
) -> tuple[Tensor, ...]:
    """Queries, keys and values. `norms` are those of the input, the queries and the keys."""
    outputs = _normed_linears(x, norms[0], layers[0], fold_lora)
    q, k, v = outputs[0].split(widths, 1) if len(outputs) == 1 else outputs
    q, k, v = (y.unflatten(1, (-1, head_dim)) for y in (_normed(q, norms[1]), _normed(k, norms[2]), v))
    # A view of the fused projection's output would keep all of that for backward.
    return rotate(q, cos, sin, query_scale), rotate(k, cos, sin), v.contiguous()


def after_attention(
    x: Tensor,
    attended: Tensor,
    layers: list[Projections],
    norms: list[Norm | None],
    activation: str,
    scale: float,
    fold_lora: bool,
) -> Tensor:
    """Attention's output projection and the MLP, each added to `x`.

    `norms` are those of attention's output, the MLP's input and the MLP's output.
    """
    o_proj, gate_up, down_proj = layers
    x = x.add(_normed(_linears(o_proj, fold_lora, Identity, attended)[0], norms[0]), alpha=scale)
    outputs = _normed_linears(x, norms[1], gate_up, fold_lora)
    gate, up = outputs[0].chunk(2, 1) if len(outputs) == 1 else outputs
    return x.add(
        _normed(_linears(down_proj, fold_lora, GATES[activation], gate, up)[0], norms[2]), alpha=scale
    )


def before_experts(
    x: Tensor, attended: Tensor, layers: list[Projections], norm: Norm, fold_lora: bool
) -> tuple[Tensor, Tensor]:
    """`x` plus attention's output projection, and the norm of that."""
    x = x + _linears(layers[0], fold_lora, Identity, attended)[0]
    return x, _normed(x, norm)


def _gain(norm: Norm) -> Tensor:
    return 1 + norm.weight.float() if norm.zero_centered else norm.weight


def _linears(
    layers: Projections, fold_lora: bool, make_input: Callable[..., Input], first: Tensor, second: Any = None
) -> tuple[Tensor, ...]:
    if isinstance(layers, Joined):
        return joined_linears(layers, make_input, first, second)
    return fused_linears(layers, fold_lora, make_input, first, second)


def _normed_linears(x: Tensor, norm: Norm | None, layers: Projections, fold_lora: bool) -> tuple[Tensor, ...]:
    if norm is None:
        return _linears(layers, fold_lora, Identity, x)
    return _linears(layers, fold_lora, partial(RMSNorm, eps=norm.eps), x, _gain(norm))


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    """Each stretch of a row that is as wide as the norm: a head, or the whole row."""
    if norm is None:
        return x
    gain = _gain(norm)
    return (
        F.rms_norm(x.unflatten(1, (-1, len(gain))).to(gain.dtype), gain.shape, gain, norm.eps)
        .flatten(1)
        .to(x.dtype)
    )
