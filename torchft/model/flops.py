"""FLOPs of a forward and backward pass. Shared tokens count once, and only computed gradients count."""

from collections.abc import Sequence
from math import prod

from torch import nn

from torchft.model.args import ModelArgs
from torchft.model.batch import MicroBatch
from torchft.model.linear import Linear, linears
from torchft.model.moe import ExpertLinear

# A block's parts in the order in which they run. Those of one stage read the same input.
_STAGES = [
    {"input_layernorm"},
    {"q_proj", "k_proj", "v_proj", "qkv_proj"},
    {"q_norm", "k_norm"},
    {"o_proj"},
    {"post_attention_layernorm", "pre_feedforward_layernorm"},
    {"gate_proj", "up_proj", "gate_up_proj", "gate"},
    {"down_proj"},
    {"post_feedforward_layernorm"},
]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _matrices(linear: nn.Linear, experts_per_token: int) -> tuple[int, int, int]:
    """How many of a layer's matrices a token passes through, and their inputs and outputs."""
    used, stacked = (experts_per_token, linear.experts) if isinstance(linear, ExpertLinear) else (1, 1)
    return used, linear.in_features, linear.out_features // stacked


def _attention(args: ModelArgs, pairs: int) -> int:
    return 4 * pairs * args.n_heads * args.head_dim


def _per_row(module: nn.Module, input_needs_grad: bool, experts_per_token: int = 0) -> int:
    """FLOPs per token of the linear layers inside `module`, which a user may have wrapped or replaced."""
    count = 0
    for linear in module.modules():
        if not isinstance(linear, nn.Linear):
            continue
        used, inputs, outputs = _matrices(linear, experts_per_token)
        count += used * (1 + input_needs_grad + linear.weight.requires_grad) * inputs * outputs
        if isinstance(linear, Linear) and linear.lora_B is not None:
            count += used * linear.lora_B.shape[1] * ((2 + input_needs_grad) * inputs + 3 * outputs)
    return 2 * count


def forward_flops(args: ModelArgs, block: nn.Module, index: int, batch: MicroBatch) -> tuple[int, int]:
    """What recomputing a block costs: its linear layers without their adapters, and its attention."""
    weights = sum(prod(_matrices(each, args.experts_per_token)) for each in linears(block))
    return 2 * weights * batch.nodes, _attention(args, batch.paths.pairs(args.window(index)))


def count_flops(
    args: ModelArgs, embedding: nn.Module, blocks: Sequence[nn.Module], head: nn.Module, batch: MicroBatch
) -> int:
    pairs = {window: batch.paths.pairs(window) for window in {None, args.sliding_window}}
    total, needs_grad = 0, _trains(embedding)
    for index, block in enumerate(blocks):
        attention = _attention(args, pairs[args.window(index)])
        rows, parts = batch.nodes, {name.rpartition(".")[2]: part for name, part in block.named_modules()}
        for stage in _STAGES:
            if "o_proj" in stage:
                total += attention * (3 if needs_grad else 1)
                rows = len(batch.row_nodes) if block is blocks[-1] else rows
            present = [parts[name] for name in stage & parts.keys()]
            total += rows * sum(_per_row(part, needs_grad, args.experts_per_token) for part in present)
            needs_grad = needs_grad or any(map(_trains, present))
    return total + len(batch.row_nodes) * _per_row(head, True)
