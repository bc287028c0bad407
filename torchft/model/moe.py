"""A mixture of experts in place of a block's MLP. No token is dropped, and no loss balances the experts."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchft.model.args import ModelArgs
from torchft.model.batch import MicroBatch
from torchft.model.layers import activate
from torchft.model.linear import Linear


class Router(Linear):
    """A small error in its scores can change the choice of experts, so it keeps its precision."""

    compressible = False


class ExpertLinear(Linear):
    """One projection of all the experts, with their rows end to end.

    Being a matrix, it is sharded, quantized and read by rows like any other, over any number of ranks.
    Each expert has its own rows of `lora_A` and `lora_B` too.
    """

    def __init__(self, experts: int, in_features: int, out_features: int):
        super().__init__(in_features, experts * out_features)
        self.experts = experts

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:  # type: ignore[override]
        """`x` has the first expert's inputs, then the second's, and so on."""

        def each(x: Tensor, stacked: Tensor) -> Tensor:
            matrices = stacked.unflatten(0, (self.experts, -1)).unbind()
            return torch.cat(list(map(F.linear, x.split(counts), matrices)))

        def base(x: Tensor) -> Tensor:
            return each(x, self.dense_weight(x.dtype))

        if self.format is not None and torch.is_grad_enabled():  # unpack again in backward, to save memory
            y = checkpoint(base, x, use_reentrant=False, preserve_rng_state=False)
        else:
            y = base(x)
        if self.lora_A is None or self.lora_B is None:
            return y
        return y + self.lora_scale * each(each(x, self.lora_A), self.lora_B)


class Experts(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.gate_up_proj = ExpertLinear(args.n_experts, args.dim, 2 * args.expert_ffn_dim)
        self.down_proj = ExpertLinear(args.n_experts, args.expert_ffn_dim, args.dim)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """For each token, the weighted sum of the MLPs of its `chosen` experts."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=self.args.n_experts).tolist()
        gate, up = self.gate_up_proj(x.index_select(0, order // chosen.shape[1]), counts).chunk(2, 1)
        outputs = self.down_proj(activate(gate, self.args.activation) * up, counts)
        by_token = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(x.dtype)


class MoE(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.args = args
        self.gate = Router(args.dim, args.n_experts)
        self.experts = Experts(args)
        self.routes: list[Tensor] = []  # the experts chosen in each tile of the last pass, for the metrics

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, *self.route(x))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their fp32 weights, both [tokens, experts_per_token]."""
        weights, chosen = self.gate(x).float().softmax(-1).topk(self.args.experts_per_token)
        self.routes.append(chosen)
        return chosen, weights / weights.sum(-1, keepdim=True) if self.args.normalize_router else weights


def forget_routes(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, MoE):
            module.routes.clear()


def tokens_per_expert(args: ModelArgs, blocks: Sequence[nn.Module], batch: MicroBatch) -> Tensor:
    """Where the last forward pass, which was over `batch`, sent its tokens: [layers, experts].

    So that the layout does not change it, a shared token counts once for each of its sequences, and the last
    block counts only the tokens that predict something.
    """
    batch, device = batch.context_slice.batch if batch.context_slice else batch, batch.tokens.device
    counts = torch.zeros(len(blocks), args.n_experts, dtype=torch.int64, device=device)
    if not batch.example_ids or batch.multiplicities is None:  # padding
        return counts
    for total, block in zip(counts, blocks, strict=True):
        for chosen in (torch.cat(part.routes) for part in block.modules() if isinstance(part, MoE)):
            tokens = batch.multiplicities
            if block is blocks[-1]:  # the fused kernel routes only the rows
                chosen = chosen[batch.target_nodes if len(chosen) == batch.nodes else batch.target_rows]
                tokens = batch.target_weights.long()
            total.index_add_(0, chosen.flatten(), tokens[:, None].expand_as(chosen).flatten())
    return counts
