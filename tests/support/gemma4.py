"""Tiny Gemma 4s in transformers, with the parts of each published size."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import WINDOW
from tests.support.models import DEBUG_MODEL
from tests.support.reference import TOKENS

_VOCAB_SIZE = json.loads((DEBUG_MODEL / "config.json").read_text())["vocab_size"]
_PAIR = ["sliding_attention", "full_attention"]
_COMMON = {
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": _PAIR,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": int(TOKENS[3]),
    "max_position_embeddings": 4096,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [*_PAIR, "sliding_attention", *_PAIR],  # the first layer has two borrowers
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    # At 8, a token's gates can all be near 0, and the norm after them then magnifies any rounding.
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": _VOCAB_SIZE,
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4, "patch_size": 2}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
_AUDIO |= {"subsampling_conv_channels": [4, 4]}

# For each size: the model's type, its text model's settings, and its towers'.
VARIANTS = {
    "E2B": ("gemma4", _SMALL, {"vision_config": _VISION, "audio_config": _AUDIO}),
    "12B": (
        "gemma4_unified",
        _KEYS_AS_VALUES,
        {"vision_config": {"mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8, "patch_size": 2}},
    ),
    "26B": ("gemma4", _KEYS_AS_VALUES | _EXPERTS, {"vision_config": _VISION}),
    "text": ("gemma4_text", _KEYS_AS_VALUES | _EXPERTS | _SMALL, None),  # every part at once
}


def write_gemma4(folder, variant, dtype=torch.float32):
    """Its weights, norms and scales are large and random. It has the debug model's tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model_type, text, towers = json.loads(json.dumps(VARIANTS[variant]))  # transformers writes into them
    text = json.loads(json.dumps(_COMMON)) | text
    if towers:
        config = AutoConfig.for_model(model_type, text_config=text, **towers)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **text))
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        if weight.ndim:
            # Nothing scales attention's scores, so the real models' norms of the keys are small too.
            weight.normal_(0.3 if "k_norm" in name else float(weight.ndim == 1), 0.15)
    model.to(dtype).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEBUG_MODEL / name, folder)
    return folder


def add_unused_projections(folder):
    """The published E2B and E4B hold a k_proj, v_proj and k_norm for the layers that borrow."""
    file = folder / "model.safetensors"
    tensors = load_file(file)
    for part in "k_proj", "v_proj", "k_norm":
        lenders = tensors[f"model.language_model.layers.0.self_attn.{part}.weight"]
        tensors[f"model.language_model.layers.2.self_attn.{part}.weight"] = -lenders
    save_file(tensors, file, {"format": "pt"})
