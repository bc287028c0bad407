"""These classes read the config.json of Qwen2 (which covers Qwen2.5), Qwen3 and Qwen3's expert models."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from torchft.formats.families.family import FamilyConfig


class _QwenKeys(FamilyConfig):
    """The keys and defaults that Qwen's families share."""

    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    sliding_window: NonNegativeInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, this many first layers have no window

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Qwen2Config(_QwenKeys):
    """Qwen2 is a Llama with biases on its queries, keys and values."""

    window_by_layer = True

    def switches(self) -> dict[str, Any]:
        return {"qkv_bias": True}

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen3Config(_QwenKeys):
    """Qwen3 is a Llama with a norm on each head's queries and keys."""

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    window_by_layer = True

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for Qwen3's QK norm and its optional biases."""
        return {"qk_norm": True, "qkv_bias": self.attention_bias, "output_bias": self.attention_bias}

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen3MoeConfig(_QwenKeys):
    """Qwen3's expert models have Qwen3's attention, and experts in place of some or all of the MLPs."""

    num_key_value_heads: PositiveInt | None = 4
    attention_bias: bool = False
    pad_token_id: int | None = None
    num_experts: PositiveInt = 128
    num_local_experts: PositiveInt | None = None  # another name for num_experts, which wins
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt | None = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1  # every nth layer has experts
    mlp_only_layers: list[int] | None = None  # these layers have none, whatever the step says

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for Qwen3's attention, and for the experts and their router."""
        layers = range(self.num_hidden_layers)
        return {
            "qk_norm": True,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "padding_id": self.in_vocabulary(self.pad_token_id),
            "n_experts": self.num_local_experts or self.num_experts,
            "experts_per_token": self.num_experts_per_tok,
            "expert_ffn_dim": self.moe_intermediate_size or self.intermediate_size,
            "normalize_router": self.norm_topk_prob,
            "dense_layers": tuple(layer for layer in layers if not self._has_experts(layer)),
        }

    def _has_experts(self, layer: int) -> bool:
        """Return whether `layer`, counted from 0, has experts in place of a dense MLP."""
        return (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())
