"""This class reads the config.json of gpt-oss."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from torchft.formats.families.family import FamilyConfig


class GptOssConfig(FamilyConfig):
    """gpt-oss has attention sinks, a window in every second layer, and clamped experts with biases."""

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 131072
    sliding_window: NonNegativeInt | None = 128
    attention_bias: bool = True
    pad_token_id: int | None = None
    num_local_experts: PositiveInt = 128
    num_experts: PositiveInt | None = None  # another name for num_local_experts, which wins
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0
    # OpenAI's own names for num_experts_per_tok and for YaRN's original length. transformers ignores them.
    experts_per_token: int | None = None
    initial_context_length: int | None = None

    window_by_layer = True
    rope_defaults: ClassVar = {
        "rope_theta": 150_000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for the sinks, the biases, and the experts with their gate."""
        return {
            "attention_sinks": True,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "mlp_bias": True,
            "padding_id": self.in_vocabulary(self.pad_token_id),
            "n_experts": self.num_experts or self.num_local_experts,
            "experts_per_token": self.num_experts_per_tok,
            "expert_ffn_dim": self.intermediate_size,
            "interleaved_experts": True,
            "swiglu_limit": self.swiglu_limit,
            "swiglu_alpha": self.swiglu_alpha,
        }

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0
