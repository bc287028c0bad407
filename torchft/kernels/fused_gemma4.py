"""`Gemma4Block.forward`, from the parts of fused_block.py. The router and `finish` stay plain modules."""

from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.kernels.fused_block import (
    FusedBlock,
    Norm,
    Projections,
    apply_linears,
    apply_norm,
    normed_linears,
    own_class,
)
from torchft.kernels.fused_experts import FusedExperts
from torchft.kernels.fused_linear import GATES, Identity
from torchft.model.adapter_call import CURRENT_ADAPTER
from torchft.model.gemma4 import Gemma4Block
from torchft.model.links import BlockOutput
from torchft.model.mixer import Context
from torchft.model.moe import CURRENT_EXPERT_LOAD
from torchft.model.rope import rotate
from torchft.model.transformer import Block


@dataclass(frozen=True)
class FusedGemma4Block(FusedBlock):
    """The block kernel of Gemma 4."""

    def accepts(self, block: Block) -> bool:
        return own_class(block) is Gemma4Block

    def __call__(self, block: Block, x: Tensor, context: Context) -> BlockOutput:  # type: ignore[override]
        """Compute `Gemma4Block.forward`. In the last block, all after attention runs only on its rows."""
        kernel = replace(self, compiled=False, fold_lora=False) if context.generating else self
        if kernel.compiled and torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_()  # or, with LoRA, the first block would compile separately
        links = context.links
        projected = kernel.before_mixing(block, x, context)
        attended = block.mixer.mix_all_nodes([*projected, *links.borrowed], context)
        if context.rows is not None:
            x, attended, *inputs = (y.index_select(0, context.rows) for y in (x, attended, *links.inputs))
            context = replace(context, links=links._replace(inputs=tuple(inputs)))
        return links.output(kernel.after_mixing(block, x, attended, context), projected)

    def before_mixing(self, block: Block, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        """Compute the queries, and any keys and values of the block's own, from its input, [nodes, dim]."""
        attention = cast(Gemma4Block, block).self_attn
        k_norm = None if attention.borrows else Norm.of(attention.k_norm)
        return self._run(
            before_attention,
            [x, context.cos, context.sin, context.query_scale],
            [self._projections(attention.input_layers(), x, context)],
            [Norm.of(block.input_layernorm), Norm.of(attention.q_norm), k_norm],
            block.args.head_dim,
        )

    def after_mixing(self, block: Block, x: Tensor, mixed: Tensor, context: Context) -> Tensor:
        """Compute the block's output from its input and attention's result, [nodes, heads, head_dim]."""
        block = cast(Gemma4Block, block)
        with CURRENT_ADAPTER.set(context.adapter), CURRENT_EXPERT_LOAD.set(context.expert_load):
            if block.args.n_experts:
                x = self._add_updates_with_experts(block, x, mixed, context)
            else:
                x = super().after_mixing(block, x, mixed, context)
            return block.finish(x, *context.links.inputs)

    def _add_updates_with_experts(
        self, block: Gemma4Block, x: Tensor, mixed: Tensor, context: Context
    ) -> Tensor:
        """Add attention's update to `x`, and then that of the MLP and the experts."""
        groups = [[block.self_attn.o_proj], block.mlp.input_layers(), [block.mlp.down_proj]]
        norms = [
            block.post_attention_layernorm,
            block.pre_feedforward_layernorm,
            block.post_feedforward_layernorm_1,
            block.pre_feedforward_layernorm_2,
        ]
        x, from_mlp, normed = self._run(
            before_experts,
            [x, mixed.flatten(1).contiguous()],
            [self._projections(group, x, context) for group in groups],
            [Norm.of(norm) for norm in norms],
            block.args.activation,
        )
        chosen, weights = block.router(x)
        experts = FusedExperts(self.groups, self.compiled)
        from_experts = experts(block.experts, normed, chosen, weights, context.adapter)
        update = from_mlp + block.post_feedforward_layernorm_2(from_experts)
        return x + block.post_feedforward_layernorm(update)


def before_attention(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_scale: Tensor | None,
    layers: list[Projections],
    norms: list[Norm],
    head_dim: int,
    fold_lora: bool,
) -> tuple[Tensor, ...]:
    """Compute `Gemma4Attention.project` from `x`, [nodes, dim]. There are one, two or three projections."""
    (projections,) = layers
    input_norm, q_norm, k_norm = norms
    by_head = (-1, head_dim)
    q, *others = normed_linears(x, input_norm, projections, fold_lora)
    q = rotate(apply_norm(q, q_norm).unflatten(1, by_head), cos, sin, query_scale)
    if not others:
        return (q,)
    k = rotate(apply_norm(others[0], k_norm).unflatten(1, by_head), cos, sin)
    v = F.rms_norm(others[-1].unflatten(1, by_head), [head_dim], eps=k_norm.eps)
    return q, k, v


def before_experts(
    x: Tensor,
    attended: Tensor,
    layers: list[Projections],
    norms: list[Norm],
    activation: str,
    fold_lora: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add attention's update to `x`. Return the sum, the MLP's normed output, and the experts' input."""
    o_proj, gate_up, down_proj = layers
    attention_output_norm, mlp_input_norm, mlp_output_norm, experts_input_norm = norms
    (update,) = apply_linears(o_proj, fold_lora, Identity, attended)
    x = x + apply_norm(update, attention_output_norm)
    gate, up = normed_linears(x, mlp_input_norm, gate_up, fold_lora)
    (update,) = apply_linears(down_proj, fold_lora, GATES[activation], gate, up)
    return x, apply_norm(update, mlp_output_norm), apply_norm(x, experts_input_norm)
