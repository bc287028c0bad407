"""Gemma 4: what its blocks and its decoder have beyond those of transformer.py.

Every size norms its values, has wider heads in the layers without a window, and multiplies each block's
output by a constant. The rest depends on the size:

    E2B, E4B        each layer reads an embedding of its own; the last layers borrow earlier keys and values
    12B, 26B, 31B   the layers without a window use their keys' projection for their values too
    26B             each block has experts beside its MLP
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchft.model.adapter_call import CURRENT_ADAPTER, AdapterCall
from torchft.model.args import ModelArgs
from torchft.model.batch import MicroBatch
from torchft.model.execution import Execution, run_by_execution
from torchft.model.kv_cache import BorrowedKVCache, KVCache
from torchft.model.layers import activate, make_norm
from torchft.model.linear import Linear
from torchft.model.links import BlockOutput, Links
from torchft.model.mixer import Context, Cost, Stages
from torchft.model.moe import CURRENT_EXPERT_LOAD, ExpertLoad, Experts, Router
from torchft.model.rope import rotate
from torchft.model.state import BoundState, LayerState
from torchft.model.transformer import MLP, Attention, Block, Decoder, Llama


class Gemma4Attention(Attention):
    """Attention with normed values, which may be made from the keys or, with those, be an earlier layer's."""

    def __init__(self, args: ModelArgs, layer: int):
        super().__init__(args, layer)
        self.borrows = args.kv_lender(layer) is not None
        self.keys_as_values = args.keys_as_values and self.window is None
        if self.borrows:
            del self.k_proj, self.v_proj, self.k_norm
            return
        self.v_norm = nn.RMSNorm(args.head_dim, args.norm_eps, elementwise_affine=False)
        if self.keys_as_values:
            del self.v_proj

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Sequence[Tensor]]:  # type: ignore[override]
        """Compute the block's update, [nodes, dim]. The operands come with it, for a block that lends."""
        projected = self.project(x, context)
        mixed = self.mix_all_nodes([*projected, *context.links.borrowed], context)
        return self.output(mixed), projected

    def project(self, x: Tensor, context: Context) -> Sequence[Tensor]:
        """Compute the queries, and unless they are borrowed the keys and values: [nodes, heads, head_dim]."""
        by_head = (-1, self.args.head_dim)
        q = self.q_norm(self.q_proj(x).unflatten(1, by_head))
        q = rotate(q, context.cos, context.sin, context.query_scale)
        if self.borrows:
            return (q,)
        k = self.k_proj(x).unflatten(1, by_head)
        v = k if self.keys_as_values else self.v_proj(x).unflatten(1, by_head)
        return q, rotate(self.k_norm(k), context.cos, context.sin), self.v_norm(v)

    def input_layers(self) -> list[Linear]:
        if self.borrows:
            return [self.q_proj]
        return [self.q_proj, self.k_proj] if self.keys_as_values else super().input_layers()

    def new_state(self, kv_cache: type[KVCache], earlier: Sequence[LayerState]) -> LayerState:
        lender = self.args.kv_lender(self.layer)
        return super().new_state(kv_cache, earlier) if lender is None else BorrowedKVCache(earlier[lender])

    def cost(self, itemsize: int, ranks: int = 1) -> Cost:
        """State attention's memory for one token. Borrowed keys and values count where they were made."""
        args = self.args
        cost = super().cost(itemsize, ranks)
        if not self.borrows:
            return cost._replace(normed_width=sum(args.qkv_widths))
        # Under context parallelism, a layer gets its own copy of them in the exchange of heads.
        operands = cost.output if ranks == 1 else cost.operands
        return cost._replace(operands=operands, normed_width=args.n_heads * args.head_dim)


class Gemma4Router(nn.Module):
    """Chooses each token's experts from the residual stream. It has a norm, and a scale for each expert."""

    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.norm = nn.RMSNorm(args.dim, args.norm_eps, elementwise_affine=False)
        self.scale = nn.Parameter(torch.ones(args.dim))
        self.proj = Router(args.dim, args.n_experts)
        self.per_expert_scale = nn.Parameter(torch.ones(args.n_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the chosen experts and their fp32 weights, both [nodes, experts_per_token]."""
        scores = self.proj(self.norm(x) * self.scale * self.args.dim**-0.5)  # [nodes, experts]
        best, chosen = scores.float().topk(self.args.experts_per_token)
        if load := CURRENT_EXPERT_LOAD.get():
            load.record(self, chosen)
        return chosen, best.softmax(-1) * self.per_expert_scale[chosen]


class Gemma4Block(Block):
    """One layer: attention, an MLP with any experts beside it, any per-layer embedding, and a scale."""

    self_attn: Gemma4Attention
    mlp: MLP

    def _add_parts(self, args: ModelArgs, layer: int) -> None:
        self._mixer_name = Gemma4Attention.module_name
        self.self_attn = Gemma4Attention(args, layer)
        self.mlp = MLP(args)
        self.input_layernorm = make_norm(args, args.dim)
        self.post_attention_layernorm = make_norm(args, args.dim)
        self.pre_feedforward_layernorm = make_norm(args, args.dim)
        self.post_feedforward_layernorm = make_norm(args, args.dim)
        if args.n_experts:
            self.router = Gemma4Router(args)
            self.experts = Experts(args)
            self.post_feedforward_layernorm_1 = make_norm(args, args.dim)  # after the MLP
            self.pre_feedforward_layernorm_2 = make_norm(args, args.dim)  # around the experts
            self.post_feedforward_layernorm_2 = make_norm(args, args.dim)
        if args.per_layer_dim:
            self.per_layer_input_gate = Linear(args.dim, args.per_layer_dim)
            self.per_layer_projection = Linear(args.per_layer_dim, args.dim)
            self.post_per_layer_input_norm = make_norm(args, args.dim)
        # This is a constant: it never gets a gradient. As a parameter, it is loaded and saved like the rest.
        self.layer_scalar = nn.Parameter(torch.ones(1))

    @run_by_execution
    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        """Update the residual stream, [nodes, dim]. A block that lends also returns its keys and values."""
        from_attention, projected = self.self_attn(self.input_layernorm(x), context)
        x = self.finish(self._add_updates(x, from_attention), *context.links.inputs)
        return context.links.output(x if context.rows is None else x.index_select(0, context.rows), projected)

    def after_mixing(self, x: Tensor, mixed: Tensor, context: Context) -> Tensor:
        return self.finish(super().after_mixing(x, mixed, context), *context.links.inputs)

    def _add_updates(self, x: Tensor, from_mixer: Tensor) -> Tensor:
        """Add attention's update to `x`, and then that of the MLP and any experts."""
        x = x + self.post_attention_layernorm(from_mixer)
        update = self.mlp(self.pre_feedforward_layernorm(x))
        if self.args.n_experts:
            from_experts = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
            from_experts = self.post_feedforward_layernorm_2(from_experts)
            update = self.post_feedforward_layernorm_1(update) + from_experts
        return x + self.post_feedforward_layernorm(update)

    def finish(self, x: Tensor, embedding: Tensor | None = None) -> Tensor:
        """Add what `x` lets through of the layer's `embedding`, [nodes, per_layer_dim], and scale the sum."""
        if embedding is not None:
            gate = activate(self.per_layer_input_gate(x), self.args.activation)  # [nodes, per_layer_dim]
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gate * embedding))
        return x * self.layer_scalar.detach()

    def _list_stages(self) -> Stages:
        """List the block's linear layers in the order in which `forward` runs them."""
        stages = super()._list_stages()
        later: list[list[Linear]] = []
        if self.args.n_experts:
            later += [[self.router.proj, self.experts.gate_up_proj], [self.experts.down_proj]]
        if self.args.per_layer_dim:
            later += [[self.per_layer_input_gate], [self.per_layer_projection]]
        return stages._replace(after_mixing=stages.after_mixing + later)


class _PerLayerProjection(Linear):
    """The layer that makes a part of every layer's embedding from the token's main one.

    It is never quantized, since FSDP gathers it with the embeddings, in a group that it casts.
    """

    compressible = False


class Gemma4Decoder(Decoder):
    """A decoder that hands each block its per-layer embedding, and the keys and values that it borrows."""

    block_class = Gemma4Block

    def __init__(self, args: ModelArgs):
        super().__init__(args)
        if args.per_layer_dim:
            width = args.n_layers * args.per_layer_dim
            self.embed_tokens_per_layer = nn.Embedding(args.vocab_size, width, args.padding_id)
            self.per_layer_model_projection = _PerLayerProjection(args.dim, width)
            self.per_layer_projection_norm = make_norm(args, args.per_layer_dim)

    def forward(
        self,
        batch: MicroBatch,
        execution: Execution,
        states: Sequence[BoundState] | None = None,
        adapter: bool = True,
        expert_load: ExpertLoad | None = None,
    ) -> Tensor:
        """Compute the final hidden states, [rows, dim], of the nodes that predict something."""
        adapter_call = AdapterCall(on=adapter, seed=batch.local.seed)
        x, inputs = self._embed(batch.local, execution, adapter_call)
        contexts = execution.schedule(self._contexts(batch, states, adapter_call, expert_load))
        lenders = [self.args.kv_lender(layer) for layer in range(len(contexts))]
        lent: dict[int | None, tuple[Tensor, ...]] = {}  # keys and values, by the layer that made them
        for layer, (block, context) in enumerate(zip(self.layers, contexts, strict=True)):
            links = Links(lent.get(lenders[layer], ()), inputs[layer], lends=layer in lenders)
            output = block(x, replace(context, links=links))
            if links.lends:
                x, keys, values = output
                lent[layer] = (keys, values)
            else:
                x = output
        return execution.final_norm(self.norm, x)

    def _embed(
        self, batch: MicroBatch, execution: Execution, adapter: AdapterCall
    ) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """Give the first block's input, [nodes, dim], and each block's `Links.inputs`."""
        args = self.args
        if not args.per_layer_dim:
            x = execution.embed(self.embed_tokens, batch, adapter) * args.embedding_scale
            return x, [()] * args.n_layers
        by_layer = (args.n_layers, args.per_layer_dim)
        # Of the two tables, this one is the larger, and the one that may be on the host.
        looked_up = execution.embed(self.embed_tokens_per_layer, batch, adapter).unflatten(1, by_layer)
        with CURRENT_ADAPTER.set(adapter):
            x = self.embed_tokens(batch.tokens) * args.embedding_scale
            projected = (self.per_layer_model_projection(x) * args.dim**-0.5).unflatten(1, by_layer)
        summed = self.per_layer_projection_norm(projected).add(looked_up, alpha=args.per_layer_dim**0.5)
        return x, [(embedding * 2**-0.5,) for embedding in summed.unbind(1)]  # each [nodes, per_layer_dim]


class Gemma4(Llama):
    """Gemma 4's text model. Its logits are soft-capped by `Head`, as `args.logit_softcap` says."""

    architecture = "gemma4"
    decoder_class = Gemma4Decoder
