"""These classes read the config.json of OLMo 2 and Olmo 3."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat

from torchft.formats.families.family import FamilyConfig


class Olmo2Config(FamilyConfig):
    """OLMo 2 has its norms after attention and the MLP, and a norm over all heads' queries and keys."""

    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False
    pad_token_id: int | None = 1

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for where OLMo has its norms, its biases and its padding token."""
        return {
            "pre_norm": False,
            "post_norm": True,
            "qk_norm": True,
            "qk_norm_across_heads": True,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "padding_id": self.in_vocabulary(self.pad_token_id),
        }


class Olmo3Config(Olmo2Config):
    """Olmo 3 is OLMo 2 with a window, and RoPE without scaling, in three layers of four."""

    sliding_window: NonNegativeInt | None = 4096

    # With no base of their own, the sliding layers take rope_theta.
    rope_defaults: ClassVar = {"rope_theta": 5e5, "rope_local_base_freq": None}
    window_by_layer = True

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0
