"""These classes read the config.json of Mistral, Ministral 3 and Mixtral."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from torchft.formats.families.family import FamilyConfig


class _MistralKeys(FamilyConfig):
    """The keys and defaults that Mistral's families share."""

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: NonNegativeInt | None = None

    def window(self) -> int | None:
        return self.sliding_window


class MistralConfig(_MistralKeys):
    """Mistral is a Llama with a sliding window."""

    sliding_window: NonNegativeInt | None = 4096

    window_by_layer = True


class Ministral3Config(_MistralKeys):
    """Ministral 3's text model has YaRN, and queries that grow with their position."""

    head_dim: PositiveInt | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 262144
    pad_token_id: int | None = 11

    rope_defaults: ClassVar = {
        "llama_4_scaling_beta": 0.0,
        "rope_parameters": {
            "type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "attention_factor": 1,
            "original_max_position_embeddings": 16384,
            "llama_4_scaling_beta": 0.1,
        },
    }

    def switches(self) -> dict[str, Any]:
        return {"padding_id": self.in_vocabulary(self.pad_token_id)}


class MixtralConfig(_MistralKeys):
    """Mixtral is a Mistral that has experts in place of every MLP."""

    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = None
    num_experts: PositiveInt = 8
    num_local_experts: PositiveInt | None = None  # another name for num_experts, which wins
    num_experts_per_tok: PositiveInt = 2

    rope_defaults: ClassVar = {"rope_theta": 1e6}

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for Mixtral's experts and its padding token."""
        return {
            "padding_id": self.in_vocabulary(self.pad_token_id),
            "n_experts": self.num_local_experts or self.num_experts,
            "experts_per_token": self.num_experts_per_tok,
            "expert_ffn_dim": self.intermediate_size,
        }
