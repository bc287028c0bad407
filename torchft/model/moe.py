"""A mixture of experts in place of a block's MLP. No token is dropped, and no loss balances the experts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchft.model.adapter_call import CURRENT_ADAPTER, Current
from torchft.model.args import ModelArgs
from torchft.model.batch import MicroBatch
from torchft.model.layers import activate
from torchft.model.linear import Linear


class Router(Linear):
    """The layer that scores each expert for each token.

    It is never quantized or run in float8: a small error in its scores can change the choice of experts.
    """

    compressible = False


class ExpertLinear(Linear):
    """One projection of all the experts, as one matrix: [experts * out_features, in_features].

    Being a matrix, it is sharded, quantized and read by rows like any other, over any number of ranks.
    Each expert has its own part of the bias, and its own rows of `lora_A` and `lora_B` too.
    """

    def __init__(self, experts: int, in_features: int, out_features: int, bias: bool = False):
        super().__init__(in_features, experts * out_features, bias)
        self.experts = experts

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:  # type: ignore[override]
        """Project each row of `x` with its expert. The first `counts[0]` rows are expert 0's, and so on."""

        def by_expert(x: Tensor, stacked: Tensor) -> Tensor:
            matrices = stacked.unflatten(0, (self.experts, -1)).unbind()
            pairs = zip(x.split(counts), matrices, strict=True)
            return torch.cat([F.linear(rows, matrix) for rows, matrix in pairs])

        y = self._with_weight(by_expert, x)
        if self.bias is not None:
            biases = self.bias.view(self.experts, -1)
            y = torch.cat([rows + bias for rows, bias in zip(y.split(counts), biases, strict=True)])
        if self.lora_A is None or self.lora_B is None:
            return y
        scale = self.adapter_scale(CURRENT_ADAPTER.get())
        return y + scale * by_expert(by_expert(x, self.lora_A), self.lora_B)


def split_gate_up(gate_up: Tensor, interleaved: bool) -> Sequence[Tensor]:
    """View the experts' first projection, [rows, 2 * ffn], as its gate and up parts, each [rows, ffn]."""
    return gate_up.unflatten(1, (-1, 2)).unbind(2) if interleaved else gate_up.chunk(2, 1)


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float) -> Tensor:
    """Compute gpt-oss's gated activation, in which the gate is clamped from above and `up` on both sides."""
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


class Experts(nn.Module):
    """The experts of one block, each a gated MLP."""

    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.gate_up_proj = ExpertLinear(args.n_experts, args.dim, 2 * args.expert_ffn_dim, args.mlp_bias)
        self.down_proj = ExpertLinear(args.n_experts, args.expert_ffn_dim, args.dim, args.mlp_bias)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sum the outputs of each token's `chosen` experts, times their `weights`.

        `x` and the result are [tokens, dim]. `chosen` and `weights` are [tokens, choices].
        """
        # There is a row for each (token, choice) pair, and the rows are sorted by expert.
        order = chosen.flatten().argsort(stable=True)  # [rows]
        counts = chosen.flatten().bincount(minlength=self.args.n_experts).tolist()
        rows = x.index_select(0, order // chosen.shape[1])  # [rows, dim]
        hidden = self._gated(self.gate_up_proj(rows, counts))  # [rows, expert_ffn_dim]
        outputs = self.down_proj(hidden, counts)  # [rows, dim]
        by_token = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(x.dtype)

    def _gated(self, gate_up: Tensor) -> Tensor:
        """Apply the gated activation: [rows, 2 * expert_ffn_dim] -> [rows, expert_ffn_dim]."""
        args = self.args
        gate, up = split_gate_up(gate_up, args.interleaved_experts)
        if args.swiglu_limit:
            return clamped_swiglu(gate, up, args.swiglu_limit, args.swiglu_alpha)
        return activate(gate, args.activation) * up


class MoE(nn.Module):
    """A router, and the experts that it sends each token to."""

    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.gate = Router(args.dim, args.n_experts, args.mlp_bias)
        self.experts = Experts(args)

    def forward(self, x: Tensor) -> Tensor:
        chosen, weights = self.route(self.gate(x), CURRENT_EXPERT_LOAD.get())
        return self.experts(x, chosen, weights)

    def route(self, scores: Tensor, load: "ExpertLoad | None") -> tuple[Tensor, Tensor]:
        """Choose each token's experts from the router's `scores`, [tokens, experts], and tell `load` of them.

        The results are the experts and their fp32 weights, both [tokens, experts_per_token].
        """
        weights, chosen = scores.float().softmax(-1).topk(self.args.experts_per_token)
        if load is not None:
            load.record(self, chosen)
        if self.args.normalize_router:
            weights = weights / weights.sum(-1, keepdim=True)
        return chosen, weights


class ExpertLoad:
    """Counts the tokens that forward passes send to each expert.

        load = ExpertLoad()
        model(batch, objective, expert_load=load)
        load.tokens  # [layers, experts], summed over the passes that were given `load`

    So that the layout does not change the counts, a shared token counts once for each of its sequences, and
    the last block counts only the tokens that predict something.
    """

    def __init__(self) -> None:
        self.tokens: Tensor | None = None  # None until a model with experts has run
        # During a forward pass: each MoE's choices, [tokens, experts_per_token], for each tile of tokens.
        self._chosen: dict[nn.Module, list[Tensor]] | None = None

    @contextmanager
    def counting(self, args: ModelArgs, blocks: Sequence[nn.Module], batch: MicroBatch) -> Iterator[None]:
        """Record the routers' choices inside the `with` block, and then add them to the counts of tokens.

        The block is a model's forward pass over `batch`, which is this rank's part of a micro-batch.
        """
        self._chosen = defaultdict(list)
        try:
            yield
            if args.n_experts:
                self._add(self._chosen, args, blocks, batch)
        finally:
            self._chosen = None

    def record(self, moe: nn.Module, chosen: Tensor) -> None:
        """Note a router's choices, unless the pass has ended and backward is only making them again."""
        if self._chosen is not None:
            self._chosen[moe].append(chosen)

    def _add(
        self,
        recorded: Mapping[nn.Module, list[Tensor]],
        args: ModelArgs,
        blocks: Sequence[nn.Module],
        batch: MicroBatch,
    ) -> None:
        """Add one forward pass's routing choices to the counts of tokens, [layers, experts]."""
        if self.tokens is None:
            self.tokens = batch.tokens.new_zeros(len(blocks), args.n_experts, dtype=torch.int64)
        if not batch.example_ids or batch.multiplicities is None:  # the micro-batch is padding
            return
        for total, block in zip(self.tokens, blocks, strict=True):
            for moe in (part for part in block.modules() if part in recorded):
                chosen = torch.cat(recorded[moe])
                counts = batch.multiplicities  # how many sequences each row of `chosen` stands for
                if block is blocks[-1]:
                    # The plain modules route all nodes, and the kernel only the rows that predict something.
                    chosen = chosen[batch.target_nodes if len(chosen) == batch.nodes else batch.target_rows]
                    counts = batch.target_weights.long()
                total.index_add_(0, chosen.flatten(), counts[:, None].expand_as(chosen).flatten())


CURRENT_EXPERT_LOAD = Current[ExpertLoad | None]("expert_load", None)
