"""These classes read the config.json of Llama, and of the families that only add a few keys to it."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from torchft.formats.families.family import FamilyConfig


class LlamaConfig(FamilyConfig):
    """Llama is the plain model, with optional biases."""

    attention_bias: bool = False
    mlp_bias: bool = False

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` that say which projections have a bias."""
        return {
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
        }


class SmolLM3Config(LlamaConfig):
    """SmolLM3 is a Llama that leaves RoPE out of some layers. Only those layers can have a window."""

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128004
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, an entry is 1 for a layer with RoPE
    no_rope_layer_interval: PositiveInt = 4

    rope_defaults: ClassVar = {"rope_theta": 2e6}
    per_layer_keys = ("layer_types", "no_rope_layers")
    window_by_layer = True

    def switches(self) -> dict[str, Any]:
        """Return Llama's fields of `ModelArgs`, with the padding token and the layers that have no RoPE."""
        layers = range(self.num_hidden_layers)
        return super().switches() | {
            "padding_id": self.in_vocabulary(self.pad_token_id),
            "nope_layers": tuple(layer for layer in layers if not self._has_rope(layer)),
        }

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, layer: int) -> bool:
        return not self._has_rope(layer)

    def _has_rope(self, layer: int) -> bool:
        """Return whether `layer` has RoPE: as `no_rope_layers` lists, or else in all but every nth layer."""
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0


class GraniteConfig(LlamaConfig):
    """Granite is a Llama with constant factors on its embeddings, attention, residuals and logits."""

    pad_token_id: int | None = None
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def switches(self) -> dict[str, Any]:
        """Return Llama's fields of `ModelArgs`, with the padding token and Granite's four factors."""
        return super().switches() | {
            "padding_id": self.in_vocabulary(self.pad_token_id),
            "attention_scale": self.attention_multiplier,
            "embedding_scale": self.embedding_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": 1 / self.logits_scaling,
        }
