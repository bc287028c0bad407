"""`Block.forward`, with each norm and SwiGLU fused into the linear layers that read it.

Attention's shapes change with every micro-batch, so it stays outside the compiled code. What comes before it
is one graph and what comes after it another, for all blocks and all token counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchft.kernels.compile import call_compiled
from torchft.kernels.fused_experts import FusedExperts, Groups, LoopedMM
from torchft.kernels.fused_linear import GATES, Identity, Input, Layer, RMSNorm, fused_linears
from torchft.kernels.joined_linear import Joined, can_join, join, join_frozen, joined_linears
from torchft.model.layers import ZeroCenteredRMSNorm
from torchft.model.linear import Linear
from torchft.model.mixer import Context
from torchft.model.moe import MoE
from torchft.model.rope import rotate
from torchft.model.transformer import MLP, Attention, Block

Projections = list[Layer] | Joined  # the linear layers that read one input

# The fields of `ModelArgs` that this file implements, or that do not change a block's mathematics.
# A model that sets any other field runs as plain modules, so a new switch is right before it is fast.
_KNOWN_ARGS = {
    *("vocab_size", "dim", "ffn_dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "mixers"),
    *("tie_embeddings", "max_positions", "init_std", "embedding_scale", "logit_scale", "padding_id"),
    *("rope_theta", "rope_scaling", "sliding_rope_theta", "nope_layers", "rotary_dim"),
    *("sliding_window", "sliding_layers", "attention_scale", "qk_norm", "qk_norm_across_heads"),
    *("qkv_bias", "output_bias", "mlp_bias", "fused_projections", "activation", "residual_scale"),
    *("norm_eps", "pre_norm", "post_norm", "zero_centered_norm"),
    *("n_experts", "experts_per_token", "expert_ffn_dim", "normalize_router", "dense_layers"),
}


def _own_class(module: nn.Module) -> type:
    """The class that a module was built as. FSDP replaces that with a subclass of its own making."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def layers_by_input(block: Block) -> list[list[Linear]]:
    """List a block's linear layers by their input: attention's two groups, and then a dense MLP's two."""
    attention = cast(Attention, block.mixer)
    groups = [attention.input_layers(), [attention.o_proj]]
    if isinstance(block.mlp, MLP):
        groups += [block.mlp.input_layers(), [block.mlp.down_proj]]
    return groups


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

    def accepts(self, block: Block) -> bool:
        """Whether this kernel computes all that the block does. It declines whatever it does not know."""
        args = block.args
        if _own_class(block) is not Block or type(block.mixer) is not Attention:
            return False
        if any(getattr(args, f.name) != f.default for f in fields(args) if f.name not in _KNOWN_ARGS):
            return False
        if type(block.mlp) is MoE:
            return args.residual_scale == 1 and not args.post_norm
        return type(block.mlp) is MLP

    def __call__(self, block: Block, x: Tensor, context: Context) -> Tensor:
        # Generation runs one token at a time, which is not worth compiling or copying a weight for.
        kernel = replace(self, compiled=False, fold_lora=False) if context.generating else self
        if kernel.compiled and torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_()  # or, with LoRA, the first block would compile separately
        attended = block.mixer.mix_all_nodes(kernel.before_mixing(block, x, context), context)
        if context.rows is not None:
            x, attended = x.index_select(0, context.rows), attended.index_select(0, context.rows)
        return kernel.after_mixing(block, x, attended, context)

    def before_mixing(self, block: Block, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        args, attention = block.args, cast(Attention, block.mixer)
        return self._run(
            before_attention,
            [x, context.cos, context.sin, context.query_scale],
            [self._projections(layers_by_input(block)[0], x, context)],
            [Norm.of(norm) for norm in (block.input_layernorm, attention.q_norm, attention.k_norm)],
            args.head_dim,
            args.qkv_widths,
        )

    def after_mixing(self, block: Block, x: Tensor, mixed: Tensor, context: Context) -> Tensor:
        args, attended = block.args, mixed.flatten(1).contiguous()
        layers = [self._projections(group, x, context) for group in layers_by_input(block)[1:]]
        norms = [None, Norm.of(block.post_attention_layernorm), None]
        if isinstance(block.mlp, MoE):
            x, normed = self._run(before_experts, [x, attended], layers, norms[1])
            experts = FusedExperts(self.groups, self.compiled)
            scores = block.mlp.gate.compute(normed, context.adapter)
            chosen, weights = block.mlp.route(scores, context.expert_load)
            return x + experts(block.mlp.experts, normed, chosen, weights, context.adapter)
        if args.post_norm:
            norms = [
                norms[1],
                *map(Norm.of, (block.pre_feedforward_layernorm, block.post_feedforward_layernorm)),
            ]
        return self._run(after_attention, [x, attended], layers, norms, args.activation, args.residual_scale)

    def prepare(self, blocks: Sequence[Block]) -> None:
        """Join the frozen weights now, and not in the middle of the first pass."""
        if not self.join_weights:
            return
        for block in filter(self.accepts, blocks):
            for layers in filter(can_join, layers_by_input(block)):
                join_frozen(layers)
            torch.cuda.empty_cache()  # or the allocator would come to hold the weights' old places too

    def _projections(self, layers: list[Linear], x: Tensor, context: Context) -> Projections:
        if self.join_weights and can_join(layers):
            return join(layers, context.adapter, self.compiled)
        return [Layer.of(linear, len(x), context.adapter) for linear in layers]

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
