"""These classes read the config.json of Qwen3.5's text models. Qwen3.6 and 3.8 have the same."""

from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from torchft.formats.families.family import FamilyConfig

_MIXERS = {"full_attention": "attention", "linear_attention": "deltanet"}


class Qwen35Config(FamilyConfig):
    """Qwen3.5 has gated DeltaNet in most layers, and attention with a gate on its output in the others."""

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False
    pad_token_id: int | None = None
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: PositiveInt = 4  # without `layer_types`, every nth layer has attention
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    # These say what torchft does in any case, so another value is refused.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"  # of DeltaNet
    # This is for servers. torchft keeps DeltaNet's state in fp32.
    mamba_ssm_dtype: str | None = None
    # These describe the layers for multi-token prediction, which are not trained.
    mtp_num_hidden_layers: NonNegativeInt | None = None
    mtp_use_dedicated_embeddings: bool = False

    rope_defaults: ClassVar = {"partial_rotary_factor": 0.25}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        return self

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for each layer's mixer, DeltaNet's sizes and gated attention."""
        return {
            "mixers": tuple(self._mixer(layer) for layer in range(self.num_hidden_layers)),
            "delta_key_heads": self.linear_num_key_heads,
            "delta_value_heads": self.linear_num_value_heads,
            "delta_key_dim": self.linear_key_head_dim,
            "delta_value_dim": self.linear_value_head_dim,
            "delta_conv_taps": self.linear_conv_kernel_dim,
            "gated_attention": True,
            "qk_norm": True,
            "zero_centered_norm": True,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "padding_id": self.in_vocabulary(self.pad_token_id),
        }

    def _mixer(self, layer: int) -> str:
        """Return the kind of mixer that `layer`, counted from 0, has."""
        if self.layer_types:
            return _MIXERS[self.layer_types[layer]]
        return "deltanet" if (layer + 1) % self.full_attention_interval else "attention"


class Qwen35MoeConfig(Qwen35Config):
    """Qwen3.5's expert models have experts in every layer, and one more that every token goes through."""

    intermediate_size: PositiveInt = 512  # no layer has a dense MLP, so the files leave this out
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: Literal[True] = True

    def switches(self) -> dict[str, Any]:
        """Return the dense model's fields of `ModelArgs`, and those of the experts."""
        return super().switches() | {
            "n_experts": self.num_experts,
            "experts_per_token": self.num_experts_per_tok,
            "expert_ffn_dim": self.moe_intermediate_size,
            "shared_expert_ffn_dim": self.shared_expert_intermediate_size,
        }
