"""A block's linear layers, which may have a LoRA or DoRA adapter, a packed weight and float8 matmuls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchft.model import float8
from torchft.model.quantization import FORMATS, STORAGE_DTYPE, WeightFormat
from torchft.model.token_rows import TokenRows
from torchft.seeds import derive_seed


class Linear(nn.Linear):
    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None
    lora_magnitude: nn.Parameter | None  # DoRA's: the length of each row of the adapted weight
    experts = 1  # whose matrices it stacks
    compressible = True  # whether `model.quantize` and float8 apply to it

    def __init__(self, in_features: int, out_features: int, bias: bool = False):
        super().__init__(in_features, out_features, bias)
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)
        self.register_parameter("lora_magnitude", None)
        self.lora_scale = 0.0
        self.lora_dropout = 0.0
        self.lora_name = ""
        self.format: WeightFormat | None = None  # if set, `weight` is packed in it
        self.float8 = False
        # Set by `seeded_dropout`, so that `forward` takes its input alone, as any linear layer's does.
        self.dropout_seed = 0
        self.dropout_rows: Tensor | None = None
        self.tile_mask: Tensor | None = None  # while a tile of tokens runs, its part of the mask

    def add_lora(self, name: str, rank: int, scale: float, *, dropout: float, dora: bool) -> None:
        """Add an adapter that changes nothing yet. `name` is this layer's, and seeds its dropout masks."""
        bound = self.in_features**-0.5
        lora_A = self.weight.new_empty(self.experts * rank, self.in_features)
        self.lora_A = nn.Parameter(nn.init.uniform_(lora_A, -bound, bound))
        self.lora_B = nn.Parameter(self.weight.new_zeros(self.out_features, rank))
        if dora:
            self.lora_magnitude = nn.Parameter(torch.linalg.vector_norm(self.weight, dim=1))
        self.lora_scale = scale
        self.lora_dropout = dropout
        self.lora_name = name

    def use_format(self, weight_format: WeightFormat) -> None:
        """Replace the weight with an empty, frozen one, which is to be filled from `weight_format.pack`."""
        shape = weight_format.storage(self.out_features, self.in_features)
        self.weight = nn.Parameter(self.weight.new_empty(shape, dtype=STORAGE_DTYPE), requires_grad=False)
        self.format = weight_format

    def forward(self, x: Tensor) -> Tensor:
        if self.format is not None and torch.is_grad_enabled():  # unpack again in backward, to save memory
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
        """Give the base's weight, [out_features, in_features]. A packed one is unpacked to `dtype`."""
        if self.format is None:
            return self.weight
        return self.format.unpack(self.weight, self.in_features, dtype)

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


def named_linears(model: nn.Module) -> dict[str, Linear]:
    """Find the `Linear` layers in a model, by their names in it."""
    return {name: part for name, part in model.named_modules() if isinstance(part, Linear)}


def layer_formats(model: nn.Module, quantize: str | None) -> dict[str, WeightFormat]:
    """Decide which of a model's layers are held packed, and in which format. `quantize` is the config's.

    Both the live model and an export's merge follow this, so that a merge has the weights that training had.
    """
    if quantize is None:
        return {}
    return {name: FORMATS[quantize] for name, layer in named_linears(model).items() if layer.compressible}


def use_nf4(model: nn.Module) -> None:
    use_formats(model, layer_formats(model, "nf4"))


def use_formats(model: nn.Module, formats: Mapping[str, WeightFormat]) -> None:
    """Give each layer that `formats` names an empty weight in its format. The other layers stay dense."""
    layers = named_linears(model)
    for name, weight_format in formats.items():
        layers[name].use_format(weight_format)


def use_float8(model: nn.Module, enabled: bool = True) -> None:
    """Turn float8 matmuls on or off, in all layers that can bear them."""
    for layer in linears(model):
        layer.float8 = enabled and layer.compressible


def packed_weights(model: nn.Module) -> set[nn.Parameter]:
    """Find the weights that are packed in some format. They hold bytes, so they must never be cast."""
    return {layer.get_parameter("weight") for layer in linears(model) if layer.format is not None}


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast all parameters in place, except for the packed weights."""
    for weight in set(model.parameters()) - packed_weights(model):
        weight.data = weight.data.to(dtype)
