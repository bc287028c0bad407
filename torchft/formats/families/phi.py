"""This class reads the config.json of Phi-3, which covers Phi-3.5 and Phi-4."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from torchft.formats.families.family import FamilyConfig


class Phi3Config(FamilyConfig):
    """Phi-3 is a Llama with fused projections, whose RoPE may turn only a part of each head."""

    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 4096
    pad_token_id: int | None = 32000
    sliding_window: NonNegativeInt | None = None

    rope_defaults: ClassVar = {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 4096}

    def switches(self) -> dict[str, Any]:
        return {"fused_projections": True, "padding_id": self.in_vocabulary(self.pad_token_id)}

    def window(self) -> int | None:
        return self.sliding_window
