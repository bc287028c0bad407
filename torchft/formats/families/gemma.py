"""This class reads the config.json of Gemma 3's text model."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from torchft.formats.families.family import FamilyConfig


class Gemma3Config(FamilyConfig):
    """Gemma 3 has four norms a block, GELU, and a window with its own RoPE base in most layers.

    Even the sizes have defaults, because the multimodal models' files leave some of them out.
    """

    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    pad_token_id: int | None = 0
    query_pre_attn_scalar: PositiveFloat = 256.0
    sliding_window: NonNegativeInt | None = 4096
    sliding_window_pattern: PositiveInt = 6  # every nth layer has full attention

    activation = "gelu_pytorch_tanh"
    rope_defaults: ClassVar = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
    window_by_layer = True

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for Gemma's activation, norms, scales, biases and padding."""
        return {
            "activation": "gelu_tanh",
            "qk_norm": True,
            "post_norm": True,
            "zero_centered_norm": True,
            "embedding_scale": self.hidden_size**0.5,
            "attention_scale": self.query_pre_attn_scalar**-0.5,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "padding_id": self.in_vocabulary(self.pad_token_id),
        }

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0
