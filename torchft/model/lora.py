"""A block's linear layers, which may have a LoRA or DoRA adapter, NF4 weights and float8 matmuls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchft.config import AdapterConfig
from torchft.model import float8, nf4
from torchft.model.args import ModelArgs
from torchft.model.targets import adapted_layers, kind_of
from torchft.model.token_rows import TokenRows, add_token_rows
from torchft.seeds import derive_seed


class Linear(nn.Linear):
    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None
    lora_magnitude: nn.Parameter | None  # DoRA's: the length of each row of the adapted weight
    experts = 1  # whose matrices it stacks
    compressible = True  # to NF4 and float8

    def __init__(self, in_features: int, out_features: int, bias: bool = False):
        super().__init__(in_features, out_features, bias)
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)
        self.register_parameter("lora_magnitude", None)
        self.lora_scale = 0.0
        self.lora_dropout = 0.0
        self.lora_name = ""
        self.quantized = False
        self.float8 = False
        # Set by `seeded_dropout`, so that `forward` takes its input alone, as any linear layer's does.
        self.dropout_seed = 0
        self.dropout_rows: Tensor | None = None
        self.tile_mask: Tensor | None = None  # while a tile of tokens runs, its part of the mask

    def forward(self, x: Tensor) -> Tensor:
        if self.quantized and torch.is_grad_enabled():  # unpack again in backward, to save memory
            y = checkpoint(self._base, x, use_reentrant=False, preserve_rng_state=False)
        else:
            y = self._base(x)
        if self.lora_A is None or self.lora_B is None:
            return y
        rows = self.dropout_rows
        mask = self.dropout_mask(len(x if rows is None else rows), self.dropout_seed)
        if mask is not None:
            x = x * (mask if rows is None else mask.new_ones(x.shape).index_copy_(0, rows, mask))
        y = y + self.adapter_scale(mask) * F.linear(F.linear(x, self.lora_A), self.lora_B)
        if (gain := self.dora_gain()) is None:
            return y
        return y * gain if self.bias is None else torch.addcmul(self.bias, y - self.bias, gain)

    def dora_gain(self) -> Tensor | None:
        """What scales each output to its magnitude. As in the DoRA paper, the norm gets no gradient."""
        if self.lora_magnitude is None or self.lora_A is None or self.lora_B is None or not self.lora_scale:
            return None
        with torch.no_grad():
            weight = self.dense_weight(self.lora_A.dtype).addmm(
                self.lora_B, self.lora_A, alpha=self.lora_scale
            )
            norms = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).to(weight.dtype)
        return self.lora_magnitude / norms.where(norms > 0, 1)

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        return nf4.unpack(self.weight, self.in_features, dtype) if self.quantized else self.weight

    def _base(self, x: Tensor) -> Tensor:
        weight = self.dense_weight(x.dtype)
        if not self.float8:
            return F.linear(x, weight, self.bias)
        y = float8.Linear.apply(x, weight)
        return y if self.bias is None else y + self.bias

    def dropout_mask(self, rows: int, seed: int) -> Tensor | None:
        """The adapter's dropout mask (True keeps). It depends only on the seed and this layer's name."""
        if not (self.lora_dropout and self.training and torch.is_grad_enabled()):
            return None
        if self.tile_mask is not None:
            return self.tile_mask
        mask = torch.empty(rows, self.in_features, dtype=torch.bool, device=self.weight.device)
        generator = torch.Generator(mask.device).manual_seed(derive_seed(seed, self.lora_name))
        return mask.bernoulli_(1 - self.lora_dropout, generator=generator)

    def adapter_scale(self, mask: Tensor | None) -> float:
        return self.lora_scale if mask is None else self.lora_scale / (1 - self.lora_dropout)


def linears(module: nn.Module) -> list[Linear]:
    return [part for part in module.modules() if isinstance(part, Linear)]


@contextmanager
def seeded_dropout(block: nn.Module, seed: int, rows: Tensor | None) -> Iterator[None]:
    """Make a block's adapters draw the fused kernel's dropout masks, which after attention cover `rows`."""
    layers = [layer for layer in linears(block) if layer.lora_dropout]
    for layer in layers:
        before_attention = layer.lora_name.endswith(("q_proj", "k_proj", "v_proj", "qkv_proj"))
        layer.dropout_seed, layer.dropout_rows = seed, None if before_attention else rows
    try:
        yield
    finally:
        for layer in layers:
            layer.dropout_rows = None


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Compute what the base does. The adapter's weights stay in place, where FSDP expects them."""
    scales = {layer: layer.lora_scale for layer in linears(model)}
    token_rows = [part for part in model.modules() if isinstance(part, TokenRows)]
    for layer in scales:
        layer.lora_scale = 0.0
    for rows in token_rows:
        rows.enabled = False
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.lora_scale = scale
        for rows in token_rows:
            rows.enabled = True


def add_adapter(model: nn.Module, config: AdapterConfig) -> None:
    """Freeze the model, give each target `lora_A` and `lora_B`, and let what else `config` names train."""
    model.requires_grad_(False)
    args = cast(ModelArgs, model.args)
    layers = adapted_layers(config, args)
    for name, module in model.named_modules():
        kind = "norm" if isinstance(module, nn.RMSNorm) else kind_of(name)
        if kind in config.also_train:
            module.requires_grad_(True)
        elif isinstance(module, Linear) and name in layers:
            bound, (rank, _, scale) = module.in_features**-0.5, layers[name]
            lora_A = module.weight.new_empty(module.experts * rank, module.in_features)
            module.lora_A = nn.Parameter(nn.init.uniform_(lora_A, -bound, bound))
            module.lora_B = nn.Parameter(module.weight.new_zeros(module.out_features, rank))
            if config.dora:
                module.lora_magnitude = nn.Parameter(torch.linalg.vector_norm(module.weight, dim=1))
            module.lora_scale, module.lora_dropout, module.lora_name = scale, config.dropout, name
    # A model that is built to check a kernel may have a smaller vocabulary.
    if ids := [id_ for id_ in config.train_tokens or [] if id_ < args.vocab_size]:
        add_token_rows(model, ids)


def use_nf4(model: nn.Module) -> None:
    """Replace each linear layer's weight with an empty NF4 buffer, to be filled with `nf4.pack`."""
    for layer in (each for each in linears(model) if each.compressible):
        shape = (layer.out_features, nf4.packed_row_bytes(layer.in_features) // nf4.STORAGE_DTYPE.itemsize)
        layer.weight = nn.Parameter(
            layer.weight.new_empty(shape, dtype=nf4.STORAGE_DTYPE), requires_grad=False
        )
        layer.quantized = True


def use_float8(model: nn.Module, enabled: bool = True) -> None:
    for layer in linears(model):
        layer.float8 = enabled and layer.compressible


def packed_weights(model: nn.Module) -> set[nn.Parameter]:
    """The NF4 weights. They hold packed bytes, so they must never be cast."""
    return {layer.get_parameter("weight") for layer in linears(model) if layer.quantized}


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    for weight in set(model.parameters()) - packed_weights(model):
        weight.data = weight.data.to(dtype)
