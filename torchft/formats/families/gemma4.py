"""These classes read the config.json of Gemma 4's text models."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from torchft.formats.families.family import FamilyConfig
from torchft.model.args import ModelArgs

_GLOBAL_INTERVAL = 6  # by default, every nth layer has full attention


class _Heads(BaseModel):
    """One layer's entry in `per_layer_config`: what its heads have in place of the usual sizes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Config(FamilyConfig):
    """Gemma 4 has blocks of its own, which model/gemma4.py describes.

    The published files give the heads of the layers without a window by `global_head_dim` and
    `num_global_key_value_heads`. transformers saves them as `per_layer_config`, which wins.
    """

    vocab_size: PositiveInt = 262144
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 30
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    pad_token_id: int | None = 0
    sliding_window: PositiveInt = 512
    use_bidirectional_attention: Literal["vision"] | None = None  # among an image's tokens, so not in text
    final_logit_softcapping: PositiveFloat | None = None

    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None  # it counts only with attention_k_eq_v
    per_layer_config: dict[int, _Heads] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in the layers that share

    hidden_size_per_layer_input: NonNegativeInt | None = 256
    vocab_size_per_layer_input: NonNegativeInt | None = 262144

    enable_moe_block: bool = False
    num_experts: NonNegativeInt | None = None
    top_k_experts: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None

    activation = "gelu_pytorch_tanh"
    rope_defaults: ClassVar = {
        "rope_local_base_freq": 1e4,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    old_rope_spelling = False  # llama.cpp would apply its partial_rotary_factor to the sliding layers
    window_by_layer = True

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        """Settle each layer's type as transformers does, and refuse parts that do not fit together."""
        layers = self.num_hidden_layers
        if not self.layer_types:
            self.layer_types = ["full_attention"] * layers
            for layer in range(layers):
                if (layer + 1) % _GLOBAL_INTERVAL:
                    self.layer_types[layer] = "sliding_attention"
        self.layer_types[-1] = "full_attention"
        own = self.layer_types[: max(layers - self.num_kv_shared_layers, 0)]
        if len(self.layer_types) >= layers and set(own) != set(self.layer_types[:layers]):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no keys and values to share")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must equal vocab_size")
        if self.enable_moe_block and not (
            self.num_experts and self.top_k_experts and self.moe_intermediate_size
        ):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        heads = self._global_heads()
        if self.num_attention_heads % (heads.num_key_value_heads or 1) or (heads.head_dim or 0) % 2:
            raise ValueError(
                "num_global_key_value_heads must divide num_attention_heads, and global_head_dim must be even"
            )
        return self

    def _global_heads(self) -> _Heads:
        """Return the heads of the layers without a window, from either spelling."""
        if self.per_layer_config is None:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            return _Heads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        full = {layer for layer, kind in enumerate(self.layer_types or ()) if kind == "full_attention"}
        entries = {self.per_layer_config.get(layer, _Heads()) for layer in full}
        if len(entries) > 1 or self.per_layer_config.keys() - full:
            raise ValueError(
                "per_layer_config must have one entry for all layers of full attention, and no other"
            )
        return entries.pop()

    def switches(self) -> dict[str, Any]:
        """Return the fields of `ModelArgs` for Gemma 4's blocks, its heads, and the parts that it has."""
        heads = self._global_heads()
        double_wide = self.use_double_wide_mlp and self.num_kv_shared_layers
        switches = {
            "architecture": "gemma4",
            "activation": "gelu_tanh",
            "qk_norm": True,
            "post_norm": True,
            "embedding_scale": self.hidden_size**0.5,
            "attention_scale": 1.0,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "padding_id": self.in_vocabulary(self.pad_token_id),
            "logit_softcap": self.final_logit_softcapping,
            "global_head_dim": heads.head_dim or self.head_dim,
            "global_kv_heads": heads.num_key_value_heads or self.num_key_value_heads,
            "keys_as_values": self.attention_k_eq_v,
            "borrowing_layers": self.num_kv_shared_layers,
            "borrowing_ffn_dim": 2 * self.intermediate_size if double_wide else None,
            "per_layer_dim": self.hidden_size_per_layer_input or 0,
        }
        if self.enable_moe_block:
            switches["n_experts"] = self.num_experts
            switches["experts_per_token"] = self.top_k_experts
            switches["expert_ffn_dim"] = self.moe_intermediate_size
        return switches

    def window(self) -> int | None:
        return self.sliding_window

    @classmethod
    def exported_keys(cls, args: ModelArgs) -> dict[str, Any]:
        """Return the keys that llama.cpp's converter requires, and the per-layer table's grown size."""
        keys = {
            "layer_types": [
                "sliding_attention" if args.window(layer) else "full_attention"
                for layer in range(args.n_layers)
            ],
            "global_head_dim": args.global_head_dim,
            "num_global_key_value_heads": args.global_kv_heads,
            "num_kv_shared_layers": args.borrowing_layers,
            "moe_intermediate_size": args.expert_ffn_dim or None,
        }
        return keys | {"vocab_size_per_layer_input": args.vocab_size} if args.per_layer_dim else keys


class Gemma4UnifiedConfig(Gemma4Config):
    """The text model of Gemma 4 12B is a Gemma 4 that can have neither per-layer embeddings nor experts."""

    max_position_embeddings: PositiveInt = 262144
    sliding_window: PositiveInt = 1024
    hidden_size_per_layer_input: Literal[0] | None = 0
    enable_moe_block: Literal[False] = False
