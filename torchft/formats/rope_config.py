"""This module reads and writes RoPE's settings in config.json, as transformers 4 and 5 spell them.

    transformers 4   "rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", "factor": 4}
    transformers 5   "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4}

Where sliding layers have a RoPE of their own, version 4 adds "rope_local_base_freq", and version 5 nests
"rope_parameters" under "full_attention" and "sliding_attention".
"""

import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from torchft.errors import ModelError
from torchft.formats.hub import validate
from torchft.model.args import ModelArgs, RopeScaling

ROPE_KEYS = {"rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"}
# Only a family that has one of these among its `rope_defaults` reads it.
_OPTIONAL = {"partial_rotary_factor", "llama_4_scaling_beta"}


class _Keys(BaseModel):
    """The top-level keys for RoPE, whose types are checked before anything looks inside them."""

    rope_theta: Any = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _Plain(BaseModel):
    """The settings of RoPE without scaling. Each kind of scaling is a subclass that adds its own."""

    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    llama_4_scaling_beta: NonNegativeFloat = 0.0
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: PositiveInt

    def scaling(self) -> dict[str, Any]:
        """Return the fields of `RopeScaling` for these settings. There are none for plain RoPE."""
        return {}


class _Linear(_Plain):
    """The settings of linear scaling, which divides every frequency by `factor`."""

    factor: PositiveFloat

    def scaling(self) -> dict[str, Any]:
        return {"kind": "linear", "factor": self.factor}


class _Proportional(_Plain):
    """The settings of Gemma 4's RoPE, which turns a head by only the highest of its frequencies."""

    factor: PositiveFloat = 1.0

    def scaling(self) -> dict[str, Any]:
        return {"kind": "proportional", "factor": self.factor, "rotated_share": self.partial_rotary_factor}


class _Llama3(_Plain):
    """The settings of Llama 3's scaling, which divides only the low frequencies by `factor`."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def scaling(self) -> dict[str, Any]:
        return self.model_dump(include={"factor", "low_freq_factor", "high_freq_factor"})


class _Stretched(_Plain):
    """The settings that YaRN and LongRoPE share. Either factor is derived if the file leaves it out."""

    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None

    @property
    def stretch(self) -> float:
        """How many times longer the context is than the one that the model was first trained on."""
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class _Yarn(_Stretched):
    """The settings of YaRN, which divides the low frequencies by `factor` and sharpens attention."""

    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: NonNegativeFloat = 0
    mscale_all_dim: NonNegativeFloat = 0
    truncate: bool = True
    finetuned: bool = False  # in the paper's own models; it means nothing without dynamic scaling

    def scaling(self) -> dict[str, Any]:
        """Return the fields of `RopeScaling` for YaRN, with transformers' default attention factor."""
        growth = 0.1 * math.log(max(self.stretch, 1))
        if self.mscale and self.mscale_all_dim:
            attention_factor = (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        else:
            attention_factor = 1 + growth
        return {
            "kind": "yarn",
            "factor": self.stretch,
            "low_freq_factor": self.beta_slow,
            "high_freq_factor": self.beta_fast,
            "attention_factor": self.attention_factor or attention_factor,
            "truncate": self.truncate,
        }


class _LongRope(_Stretched):
    """The settings of LongRoPE, which has a factor for each frequency, for short and for long sequences."""

    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]

    def scaling(self) -> dict[str, Any]:
        """Return the fields of `RopeScaling` for LongRoPE, with transformers' default attention factor."""
        growth = math.log(max(self.stretch, 1), max(self.original_max_position_embeddings, 2))
        return {
            "kind": "longrope",
            "factor": self.stretch,
            "attention_factor": self.attention_factor or math.sqrt(1 + growth),
            "short_factors": self.short_factor,
            "long_factors": self.long_factor,
        }


_KINDS: dict[str, type[_Plain]] = {
    "default": _Plain,
    "linear": _Linear,
    "llama3": _Llama3,
    "yarn": _Yarn,
    "longrope": _LongRope,
    "proportional": _Proportional,
}


def read_rope(
    config: dict[str, Any], defaults: dict[str, Any], max_positions: int, head_dim: int, file: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read RoPE's settings from a text model's `config`, with its family's `defaults` for what that lacks.

    Returns RoPE's fields of `ModelArgs`, and the settings that were not read, which the caller must check. A
    kind of RoPE that torchft does not implement is an error that names `file`.
    """
    config = defaults | config
    config["rope_parameters"] = config.get("rope_parameters") or defaults.get("rope_parameters")
    validate(_Keys, config, file)
    full, sliding = _settings(config)
    kind = _kind(full)
    if kind not in _KINDS:
        raise ModelError(f"{file} uses RoPE of type {kind!r}; torchft implements {', '.join(_KINDS)}")
    read = _KINDS[kind].model_fields.keys() - (_OPTIONAL - defaults.keys())
    if kind == "proportional":
        read.add("partial_rotary_factor")
    values = {"max_position_embeddings": max_positions, "original_max_position_embeddings": max_positions}
    values |= {key: value for key, value in full.items() if key in read and value is not None}
    if original := config.get("original_max_position_embeddings"):  # Phi's place for it, which wins
        values["original_max_position_embeddings"] = original
    rope = validate(_KINDS[kind], values, file)

    scaling = _scaling(rope)
    width = int(head_dim * rope.partial_rotary_factor)  # how much of a head is turned
    if kind == "proportional":  # its pairs span the whole head, and its scaling holds the factor
        width = head_dim
    if width != head_dim and (width % 2 or not width):
        raise ModelError(f"{file} cannot be used: partial_rotary_factor leaves {width} dimensions, not pairs")
    if isinstance(rope, _LongRope) and not len(rope.short_factor) == len(rope.long_factor) == width // 2:
        raise ModelError(
            f"{file} cannot be used: short_factor and long_factor need {width // 2} numbers each"
        )

    args = {
        "rope_theta": rope.rope_theta,
        "rope_scaling": scaling,
        "rotary_dim": width if width < head_dim else None,
    }
    unread = {key: value for key, value in full.items() if key not in {*read, "type", "rope_type"}}
    if "rope_local_base_freq" in defaults:  # the family's sliding layers have a RoPE of their own
        if _kind(sliding) != "default":
            raise ModelError(f"{file} scales RoPE in the sliding layers, which torchft does not implement")
        args["sliding_rope_theta"] = validate(_Plain, values | sliding, file).rope_theta
        unread |= {
            key: value for key, value in sliding.items() if key not in ("type", "rope_type", "rope_theta")
        }
    return args, unread


def rope_spellings(args: ModelArgs, source: dict[str, Any]) -> dict[str, Any]:
    """Return RoPE's keys for an export's config.json, from `args` and the base model's config `source`.

    Both spellings are written, since a reader that knows only one would silently use its default settings.
    """
    full, _ = _settings(source)
    full["rope_theta"] = args.rope_theta
    if not source.get("model_type") and args.rope_scaling:  # from a Meta folder
        full |= {
            "rope_type": "llama3",
            "factor": args.rope_scaling.factor,
            "low_freq_factor": args.rope_scaling.low_freq_factor,
            "high_freq_factor": args.rope_scaling.high_freq_factor,
            "original_max_position_embeddings": args.rope_scaling.original_max_positions,
        }
    full["rope_type"] = _kind(full)
    outer = {key: full[key] for key in ("rope_theta", "partial_rotary_factor") if key in full}
    scaling = {key: value for key, value in full.items() if key not in outer}
    if source.get("model_type") == "phi3":  # transformers 4 takes no other keys for it
        extra = ("rope_type", "original_max_position_embeddings")
        scaling = {key: value for key, value in scaling.items() if key not in extra} | {"type": "longrope"}
    old = outer | {"rope_scaling": scaling if args.rope_scaling else None}
    if not args.sliding_rope_theta:
        return old | {"rope_parameters": full}
    sliding = {"rope_type": "default", "rope_theta": args.sliding_rope_theta}
    by_layer = {"full_attention": full, "sliding_attention": sliding}
    return old | {"rope_local_base_freq": args.sliding_rope_theta, "rope_parameters": by_layer}


def _scaling(rope: _Plain) -> RopeScaling | None:
    """Return the model's form of a config's RoPE scaling, or None if nothing is scaled."""
    fields = rope.scaling()
    if rope.llama_4_scaling_beta:
        # The queries' growth is a field of RopeScaling, so plain RoPE becomes a scaling that changes nothing.
        fields = (fields or {"kind": "linear", "factor": 1.0}) | {"query_growth": rope.llama_4_scaling_beta}
    if not fields:
        return None
    return RopeScaling(**fields, original_max_positions=rope.original_max_position_embeddings)


def _settings(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Collect RoPE's settings from either spelling in `config`, as flat dicts in transformers 5's keys.

    Returns those of the layers with full attention, and those of the sliding layers. The second matter only
    to a family that tells the two apart.
    """
    outer = {"rope_theta": config.get("rope_theta", 10_000.0)}
    if "partial_rotary_factor" in config:
        outer["partial_rotary_factor"] = config["partial_rotary_factor"]
    new = config.get("rope_parameters") or {}  # transformers 5's spelling
    old = config.get("rope_scaling") or {}  # transformers 4's
    full = outer | (old or new)
    sliding = {"rope_theta": config.get("rope_local_base_freq") or full["rope_theta"]}
    by_layer_type = new and all(isinstance(each, dict) for each in new.values())
    if by_layer_type and "rope_local_base_freq" in config:
        return outer | new.get("full_attention", {}) | old, sliding | new.get("sliding_attention", {})
    return full, sliding


def _kind(settings: dict[str, Any]) -> str:
    """Return the kind of RoPE that `settings` name, such as "default" or "yarn"."""
    kind = str(settings.get("rope_type") or settings.get("type") or "default")
    # The first Phi-3 models have other names for LongRoPE.
    return "longrope" if kind in ("su", "yarn") and "long_factor" in settings else kind
