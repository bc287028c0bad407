"""The table of model families, and reading and writing Hugging Face's config.json."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from torchft.errors import ModelError
from torchft.formats.hub import validate
from torchft.formats.rope_config import ROPE_KEYS, read_rope, rope_spellings
from torchft.model.args import ModelArgs

logger = logging.getLogger(__name__)


class _Common(BaseModel):
    """The keys that every family reads, with Llama's defaults."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    initializer_range: PositiveFloat = 0.02
    tie_word_embeddings: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class _Config(_Common):
    """A family reads these only if its row gives them a default."""

    attention_bias: bool = False
    mlp_bias: bool = False
    pad_token_id: int | None = None
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    sliding_window_pattern: PositiveInt = 1
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: PositiveInt = 1
    query_pre_attn_scalar: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1
    num_experts: PositiveInt = 1
    num_local_experts: PositiveInt | None = None  # another name for it
    num_experts_per_tok: PositiveInt = 1
    moe_intermediate_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


@dataclass(frozen=True)
class Family:
    architecture: str
    # The keys that it reads beyond the common ones, and what transformers assumes where a file has none.
    defaults: dict[str, Any]
    switches: Callable[[_Config], dict[str, Any]] = lambda config: {}  # fields of ModelArgs
    # Whether a layer has the window, unless `layer_types` says. None: all or none, whatever that says.
    slides: Callable[[_Config, int], bool] | None = None
    # On disk: the module that has the experts, and their gate, up and down projections.
    expert_names: tuple[str, str, str, str] = ("mlp", "gate_proj", "up_proj", "down_proj")


def _has_rope(config: _Config, layer: int) -> bool:
    given = config.no_rope_layers  # despite its name, it is 1 for a layer with RoPE
    return bool(given[layer] if given else (layer + 1) % config.no_rope_layer_interval)


def _experts(config: _Config) -> dict[str, Any]:
    layers, step = range(config.num_hidden_layers), config.decoder_sparse_step
    return {
        "n_experts": config.num_local_experts or config.num_experts,
        "experts_per_token": config.num_experts_per_tok,
        "expert_ffn_dim": config.moe_intermediate_size or config.intermediate_size,
        "normalize_router": config.norm_topk_prob,
        "dense_layers": tuple(i for i in layers if (i + 1) % step or i in (config.mlp_only_layers or ())),
    }


_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": None}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "max_window_layers": 28}
_QWEN |= {"sliding_window": 4096, "use_sliding_window": False}
_OLMO = {"rms_norm_eps": 1e-5, "attention_bias": False, "pad_token_id": 1}
_OLMO_NORMS = {"pre_norm": False, "post_norm": True, "qk_norm": True, "qk_norm_across_heads": True}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _BIASES),
    "mistral": Family(
        "MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}, slides=lambda c, layer: True
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        _MISTRAL
        | {"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144, "pad_token_id": 11}
        | {"llama_4_scaling_beta": 0.0}
        | {
            "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, "attention_factor": 1}
            | {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
        },
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM", _QWEN, lambda c: {"qkv_bias": True}, lambda c, layer: layer >= c.max_window_layers
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128, "attention_bias": False},
        lambda c: {"qk_norm": True},
        lambda c, layer: layer >= c.max_window_layers,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN
        | {"num_key_value_heads": 4, "attention_bias": False, "num_experts": 128, "num_local_experts": None}
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None, "pad_token_id": None},
        lambda c: _experts(c) | {"qk_norm": True},
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MISTRAL
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "pad_token_id": None}
        | {"num_experts": 8, "num_local_experts": None, "num_experts_per_tok": 2},
        _experts,
        expert_names=("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
        | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
        | {"sliding_window": 4096, "sliding_window_pattern": 6, "hidden_act": "gelu_pytorch_tanh"}
        | {"tie_word_embeddings": True, "attention_bias": False, "pad_token_id": 0},
        lambda c: (
            {"activation": "gelu_tanh", "qk_norm": True, "post_norm": True, "zero_centered_norm": True}
            | {"embedding_scale": c.hidden_size**0.5, "attention_scale": c.query_pre_attn_scalar**-0.5}
        ),
        lambda c, layer: (layer + 1) % c.sliding_window_pattern > 0,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"rms_norm_eps": 1e-5, "sliding_window": None, "pad_token_id": 32000, "partial_rotary_factor": 1.0}
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        lambda c: {"fused_projections": True},
    ),
    "olmo2": Family("Olmo2ForCausalLM", _OLMO, lambda c: _OLMO_NORMS),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        _OLMO | {"sliding_window": 4096, "rope_theta": 5e5, "rope_local_base_freq": None},
        lambda c: _OLMO_NORMS,
        lambda c, layer: (layer + 1) % 4 > 0,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        _BIASES
        | {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6}
        | {"tie_word_embeddings": True, "pad_token_id": 128004, "sliding_window": None}
        | {"use_sliding_window": False, "no_rope_layers": None, "no_rope_layer_interval": 4},
        lambda c: {"nope_layers": tuple(i for i in range(c.num_hidden_layers) if not _has_rope(c, i))},
        lambda c, layer: not _has_rope(c, layer),
    ),
    "granite": Family(
        "GraniteForCausalLM",
        _BIASES
        | {"attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1}
        | {"logits_scaling": 1, "pad_token_id": None},
        lambda c: (
            {"attention_scale": c.attention_multiplier, "embedding_scale": c.embedding_multiplier}
            | {"residual_scale": c.residual_multiplier, "logit_scale": 1 / c.logits_scaling}
        ),
    ),
}
# A vision tower beside a text model: the class, and the text model's family where `text_config` names none.
MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
}

# Keys that do not change what a text model computes.
_HARMLESS = re.compile(
    r"""_.* | .*_token_(ids?|index) | .*_version | unsloth.* | transformers\.js_config | is_llama_config
    | architectures | model_type | model_name | name_or_path | auto_map | (torch_)?dtype | tokenizer_class
    | use_cache | cache_implementation | attn_implementation | use_flash_attention.* | gradient_checkpointing
    | pretraining_tp | chunk_size_feed_forward | max_window_layers | max_seq(uence)?_len(gth)?
    | model_max_length | router_aux_loss_coef | id2label | label2id | num_labels | return_dict
    | output_(attentions|hidden_states|router_logits|scores|past) | task_specific_params | finetuning_task
    | (min|max)_length | max_new_tokens | do_sample | temperature | top_[kp] | typical_p | \w+_penalty
    | num_beams | num_beam_groups | num_return_sequences | \w*no_repeat_ngram_size | \w*suppress_tokens""",
    re.VERBOSE,
)
_VISION = re.compile(r"text_config|vision_\w+|mm_\w+|\w*projector_\w+|spatial_merge_size|initializer_range")
# Keys that are harmless at one value.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("partial_rotary_factor", "full_attn_mod", "interpolate_factor"), 1),
    **dict.fromkeys(("moe_layer_freq", "routed_scaling_factor"), 1),
    "is_decoder": True,
    "position_embedding_type": "rope",
}
# Keys that give the amount of a part, so that at 0 the model has none.
_AMOUNT = re.compile(r"(n|num)_\w+|\w+_(size|layers)|\w*dropout\w*")
_DROPOUTS = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")


def text_config(values: dict[str, Any]) -> dict[str, Any]:
    """The text model's part of a config.json."""
    if values.get("model_type") not in MULTIMODAL:
        return values
    text = values.get("text_config")
    outer = {
        key: values[key] for key in ("tie_word_embeddings", "eos_token_id") if values.get(key) is not None
    }
    inner = text if isinstance(text, dict) else {}
    return {"model_type": MULTIMODAL[values["model_type"]][1]} | inner | outer | {"architectures": None}


def args_from_config(values: dict[str, Any], file: Path, *, strict: bool = True) -> ModelArgs:
    """Parse a config.json. An option that the model does not implement raises an error that names it.

    Without `strict`, an unknown key only warns: a run that has begun must go on as it was.
    """
    _check_architecture(values, file)
    _check_architecture(text := text_config(values), file)
    family = FAMILIES[text["model_type"]]
    given = family.defaults | text
    known = {*_Common.model_fields, *family.defaults}
    config = validate(_Config, {key: given[key] for key in known & given.keys()}, file)
    for key in "layer_types", "no_rope_layers":
        if 0 < len(getattr(config, key) or ()) < config.num_hidden_layers:
            raise ModelError(f"{file} cannot be used: {key} has fewer entries than num_hidden_layers")

    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    rope, unknown = read_rope(given, family.defaults, config.max_position_embeddings, head_dim, file)
    padding = config.pad_token_id
    args = ModelArgs(
        vocab_size=config.vocab_size,
        dim=config.hidden_size,
        ffn_dim=config.intermediate_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        tie_embeddings=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
        init_std=config.initializer_range,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        padding_id=padding if padding is not None and 0 <= padding < config.vocab_size else None,
    )
    args = replace(args, **rope | _windows(family, config, file) | family.switches(config))
    if args.n_heads % args.n_kv_heads or args.head_dim % 2 or not args.head_dim:
        raise ModelError(
            f"{file} cannot be used: num_key_value_heads ({args.n_kv_heads}) must divide "
            f"num_attention_heads ({args.n_heads}), and head_dim ({args.head_dim}) must be even"
        )
    if args.experts_per_token > args.n_experts:
        raise ModelError(
            f"{file} cannot be used: num_experts_per_tok is more than its {args.n_experts} experts"
        )

    unknown |= {key: value for key, value in text.items() if key not in known | ROPE_KEYS}
    if text is not values:
        unknown |= {
            key: value for key, value in values.items() if not (_VISION.fullmatch(key) or key in known)
        }
    _check_other_keys(unknown, text, args, file, strict)
    return args


def config_from_args(args: ModelArgs, source: dict[str, Any]) -> dict[str, Any]:
    """The config.json of `args`, keeping the other keys of the `source` config (empty for a Meta folder)."""
    kept = {key: value for key, value in source.items() if key not in ("_name_or_path", "auto_map")}
    # With no version, or an earlier one, transformers advises a "fix" that changes the tokenizer's ids.
    kept |= {"transformers_version": "5.0.0", "tie_word_embeddings": args.tie_embeddings}
    name = source.get("model_type", "llama")
    if name in MULTIMODAL:
        text = config_from_args(args, text_config(source))
        del text["architectures"], text["transformers_version"]
        return kept | {"architectures": [MULTIMODAL[name][0]], "text_config": text}
    family = FAMILIES[name]
    return kept | {
        "architectures": [family.architecture],
        "model_type": name,
        "vocab_size": args.vocab_size,
        "hidden_size": args.dim,
        "intermediate_size": args.ffn_dim,
        "num_hidden_layers": args.n_layers,
        "num_attention_heads": args.n_heads,
        "num_key_value_heads": args.n_kv_heads,
        "head_dim": args.head_dim,
        "hidden_act": family.defaults.get("hidden_act", "silu"),
        "rms_norm_eps": args.norm_eps,
        "max_position_embeddings": args.max_positions,
        **rope_spellings(args, family.defaults | source),
    }


def _check_architecture(values: dict[str, Any], file: Path) -> None:
    classes = {name: family.architecture for name, family in FAMILIES.items()}
    classes |= {name: architecture for name, (architecture, _) in MULTIMODAL.items()}
    name, given = str(values.get("model_type")), values.get("architectures")
    named = list(map(str, given)) if isinstance(given, list) else []
    if name not in classes or (named and classes[name].lower() not in map(str.lower, named)):
        what = "another architecture" if name in classes else f"model_type {name!r}"
        what += f" ({', '.join(named)})" if named else ""
        raise ModelError(
            f"{file} has {what}. torchft trains the language models of {', '.join(classes)}. "
            "For any other, see examples/train_any_model.py"
        )
    if quantization := values.get("quantization_config") or values.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ModelError(
            f"{file} describes a pre-quantized model (quantization_config: {method or quantization}). "
            'Give the unquantized model; for QLoRA, set model.quantize = "nf4"'
        )


def _windows(family: Family, config: _Config, file: Path) -> dict[str, Any]:
    window, layers = (
        config.sliding_window if config.use_sliding_window else None,
        range(config.num_hidden_layers),
    )
    if not window:
        return {}
    if config.layer_types:
        sliding = [layer for layer in layers if config.layer_types[layer] == "sliding_attention"]
    else:
        sliding = [layer for layer in layers if not family.slides or family.slides(config, layer)]
    if len(sliding) == len(layers):
        return {"sliding_window": window}
    if not family.slides:
        raise ModelError(f"{file} sets layer_types, but in {family.architecture} every layer has the window")
    return {"sliding_window": window, "sliding_layers": tuple(sliding)} if sliding else {}


def _check_other_keys(
    others: dict[str, Any], text: dict[str, Any], args: ModelArgs, file: Path, strict: bool
) -> None:
    """Refuse a key that nothing has read, unless it is off, harmless, or says what the model does anyway."""
    name, refused = text["model_type"], []
    activation = FAMILIES[name].defaults.get("hidden_act", "silu")
    for key in "hidden_act", "hidden_activation":
        if text.get(key) not in (None, activation):
            raise ModelError(
                f"{file} sets {key} = {text[key]!r}; for {name}, torchft implements {activation!r}"
            )
    neutral = _NEUTRAL | {"hidden_act": activation, "hidden_activation": activation}
    neutral |= dict.fromkeys(("use_qk_norm", "qk_norm", "qk_layernorm"), args.qk_norm)
    neutral |= dict.fromkeys(("qkv_bias", "use_qkv_bias", "attention_qkv_bias"), args.qkv_bias)
    for key, value in others.items():
        is_off = value is False or value in (None, [], {}) or value == neutral.get(key)
        is_off = is_off or (value == 0 and _AMOUNT.fullmatch(key) is not None)
        # Llamas that were converted from Mistrals have kept a window, which no reader of a Llama applies.
        if is_off or _HARMLESS.fullmatch(key) or (name, key) == ("llama", "sliding_window"):
            continue
        if key not in _DROPOUTS:
            refused.append(f"{key} = {value!r}")
        elif value:
            logger.warning(f"{file} sets {key} = {value}, which is not applied")
    if not refused:
        return
    problem = f"{file} sets {', '.join(refused)}, which torchft does not implement for {name}"
    if strict:
        raise ModelError(f"{problem}. If that changes nothing, remove it from a local copy of the model")
    logger.warning(f"{problem}. The run goes on without it, as it began")
