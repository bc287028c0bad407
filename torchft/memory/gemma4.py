"""The activations that Gemma 4 has beyond those that activations.py counts, in bytes for each token."""

import torch

from torchft.memory.job import trainable
from torchft.model.gemma4 import Gemma4Block
from torchft.model.transformer import Llama

_FP32 = torch.float32.itemsize


def saved_by_extras(block: Gemma4Block, itemsize: int, norm: int) -> int:
    """Count what a block saves for its per-layer embedding, its router and the norms around its experts.

    `norm` is the bytes that a norm keeps of each value. The experts' own rows are not counted here.
    """
    args = block.args
    saved = 0
    if args.per_layer_dim:
        saved += args.per_layer_dim * itemsize + args.dim * norm  # the gate, and the last norm's input
        if trainable(block.per_layer_input_gate.parameters()):  # the two layers' inputs, and the activation
            saved += (args.dim + 2 * args.per_layer_dim) * itemsize
    if args.n_experts:
        saved += 2 * args.dim * norm  # the norms after the MLP and the experts
        saved += args.dim * itemsize + args.n_experts * _FP32  # the experts' input, and the router's scores
        if trainable(block.router.parameters()):
            saved += 2 * args.dim * itemsize
    return saved


def between_blocks(model: Llama, itemsize: int) -> int:
    """Count what stays from forward to backward whatever is recomputed. It is 0 in any other family.

    That is the global layers' RoPE tables, the per-layer embeddings, and the lent keys and values.
    """
    args = model.args
    total = 2 * (args.global_head_dim or 0) * _FP32
    width = args.n_layers * args.per_layer_dim
    total += width * itemsize
    if width and trainable(model.get_submodule("model.per_layer_model_projection").parameters()):
        total += width * _FP32  # the input of their norm
    lenders = {args.kv_lender(layer) for layer in range(args.n_layers - args.borrowing_layers, args.n_layers)}
    for block in model.blocks:
        if block.mixer.layer in lenders:
            _, keys, values = block.args.qkv_widths
            total += 2 * (keys + values) * itemsize  # with their gradients
    return total
