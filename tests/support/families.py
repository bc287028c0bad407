"""A tiny model of each family, with every switch turned that its real models have."""

import json
import os
import shutil

import torch

from tests.support.models import DEBUG_MODEL
from tests.support.reference import TOKENS, reference_loss
from tests.support.runs import tiny_config

WINDOW, ORIGINAL = 7, 24  # most of SEQUENCES are longer than the first, and half longer than the second
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONG_ROPE = {"type": "longrope", "short_factor": [1, 1.2, 1.5, 2, 2, 3], "long_factor": [2, 3, 5, 8, 9, 20]}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = {"model_type": "gemma3_text", "head_dim": 24, "query_pre_attn_scalar": 10, "rope_scaling": LINEAR}
GEMMA |= {"sliding_window": WINDOW, "sliding_window_pattern": 2, "rope_local_base_freq": 100.0}
MINISTRAL = {"model_type": "ministral3", "head_dim": 24}
MINISTRAL |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.5}}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 48}
QWEN_MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
}
QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
}
QWEN_3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN_3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 12}
# DeltaNet norms what each head reads, which may be nearly 0. With the usual 1e-6, noise of 1e-7 in the
# weights moves transformers' own third gradient norm by 1%.
QWEN_3_5 |= {"rms_norm_eps": 1e-2}
QWEN_3_5_MOE = QWEN_3_5 | QWEN_MOE | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 40}
QWEN_3_5_MOE |= {"num_hidden_layers": 2, "linear_num_key_heads": 4, "linear_value_head_dim": 16}
QWEN_VISION = {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
# Its experts' matrices are square, as the real ones' are, and the limit clamps a good part of their outputs.
GPT_OSS = {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": WINDOW, "intermediate_size": 64}
GPT_OSS |= {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5, "attention_bias": True}
GPT_OSS |= {"rope_scaling": YARN | {"truncate": False}}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}

FAMILIES = {
    "llama": {"rope_scaling": LINEAR, "pad_token_id": None} | BIASES,
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW, "pad_token_id": None},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": YARN, "pad_token_id": None}
    | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "gemma3_text": GEMMA | {"tie_word_embeddings": True},
    "phi3": {"model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 20}
    | {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": ORIGINAL},
    "olmo2": {"model_type": "olmo2"},
    "olmo3": {"model_type": "olmo3", "rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 2.0}}
    | MIXED,
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "tie_word_embeddings": True},
    "granite": {"model_type": "granite", "attention_multiplier": 0.1, "embedding_multiplier": 3.0}
    | {"residual_multiplier": 0.4, "logits_scaling": 0.7}
    | BIASES,
    "ministral3": MINISTRAL,
    "qwen3_moe": QWEN_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": MIXTRAL | {"sliding_window": WINDOW},
    "gpt_oss": GPT_OSS,
    "gemma3": {"model_type": "gemma3", "text_config": GEMMA | {"tie_word_embeddings": True}},
    "mistral3": {"model_type": "mistral3", "text_config": MINISTRAL},
    "qwen3_5_text": QWEN_3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "text_config": QWEN_3_5_MOE, "vision_config": QWEN_VISION},
}
if os.environ.get("TORCHFT_TEST_ALL_FAMILIES"):  # these only combine what the others have
    FAMILIES["qwen3_5_moe_text"] = QWEN_3_5_MOE
    FAMILIES["qwen3_5"] = {"model_type": "qwen3_5", "text_config": QWEN_3_5, "vision_config": QWEN_VISION}
ON_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]  # as PEFT's target_parameters

# They fork at 10 tokens, and two of each length again at 15.
SEQUENCES = [
    torch.cat([TOKENS[:10], TOKENS[20 + fork : 25 + fork], TOKENS.flip(0)[length // 3 :]])[:length]
    for fork, length in [(0, 40), (0, ORIGINAL), (1, ORIGINAL + 1), (1, 19), (2, 6), (0, 33)]
]
RECORDS = [{"input_ids": ids.tolist()} for ids in SEQUENCES]


def plain_loop(model, config):
    """The loss and gradient norm of each step over all SEQUENCES. Alone, each picks LongRoPE's factors."""
    trained, numbers = [weight for weight in model.parameters() if weight.requires_grad], []
    optimizer = torch.optim.AdamW(trained, lr=config.optimizer.lr, weight_decay=0, eps=config.optimizer.eps)
    for _ in range(config.train.steps):
        loss = reference_loss(model, SEQUENCES, prompt=1) / sum(len(ids) - 1 for ids in SEQUENCES)
        loss.backward()
        numbers += [loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return numbers


def run_config(run_dir, source, overrides=None):
    """Three steps, each over all RECORDS in a few micro-batches."""
    options = {"train.steps": 3, "train.global_batch_size": len(RECORDS), "train.micro_batch_tokens": 110}
    options |= {"schedule.kind": "constant", "schedule.warmup_steps": 0, "optimizer.eps": 1e-6}
    return tiny_config(run_dir, source, options | (overrides or {}))


def numbers_of(steps):
    return [number for metrics in steps for number in (metrics.loss, metrics.grad_norm)]


def write_family(folder, settings, dtype=torch.float32, **saving):
    """The debug model's shape and tokenizer with `settings`. Its weights and norms are large and random."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    shape = json.loads((DEBUG_MODEL / "config.json").read_text()) | {"pad_token_id": int(TOKENS[3])}
    shape |= {"max_position_embeddings": 4 * ORIGINAL}
    del shape["architectures"]
    settings = json.loads(json.dumps(settings))  # transformers writes into it
    if "text_config" in settings:
        text = shape | settings["text_config"]
        outer = {
            "text_config": text,
            "vision_config": settings.get("vision_config", dict(VISION)),
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**settings | outer))
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape | settings))
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name and "gemma" not in model.config.model_type), 0.15)
    model.to(dtype).save_pretrained(folder, **saving)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEBUG_MODEL / name, folder)
    return folder
