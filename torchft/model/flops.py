"""The arithmetic of a training pass. Shared nodes count once, and gradients only where they are made."""

from collections.abc import Sequence

from torch import nn

from torchft.model.args import ModelArgs
from torchft.model.batch import MicroBatch
from torchft.model.block import Block
from torchft.model.projection import Projection


def _trains(*modules: nn.Module) -> bool:
    return any(parameter.requires_grad for module in modules for parameter in module.parameters())


def _per_row(linear: nn.Linear, input_needs_grad: bool) -> int:
    products = 1 + input_needs_grad + linear.weight.requires_grad
    count = products * linear.in_features * linear.out_features
    if isinstance(linear, Projection) and linear.lora_A is not None:
        rank = linear.lora_A.shape[0]
        count += rank * ((2 + input_needs_grad) * linear.in_features + 3 * linear.out_features)
    return 2 * count


def count_flops(
    args: ModelArgs, embedding: nn.Module, blocks: Sequence[Block], head: nn.Linear, batch: MicroBatch
) -> int:
    attention = 4 * batch.paths.pairs * args.n_heads * args.head_dim
    total, needs_grad = 0, _trains(embedding)
    for block in blocks:
        rows = len(batch.row_nodes) if block is blocks[-1] else batch.nodes
        output, gate, up, down = block.late_projections
        for norms, projections, count in [
            ([block.input_layernorm], block.early_projections, batch.nodes),
            ([], [output], rows),
            ([block.post_attention_layernorm], [gate, up], rows),
            ([], [down], rows),
        ]:
            needs_grad = needs_grad or _trains(*norms)
            if projections[0] is output:
                total += attention * (3 if needs_grad else 1)
            total += count * sum(_per_row(projection, needs_grad) for projection in projections)
            needs_grad = needs_grad or _trains(*projections)
    return total + len(batch.row_nodes) * _per_row(head, True)
