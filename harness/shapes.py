"""The shapes of published models, and model folders of any shape that need no download and no disk."""

import json
import math
import shutil
from collections import defaultdict
from pathlib import Path

from torchft.formats.source import open_source
from torchft.model.build import trainable_shapes

DEBUG_MODEL = Path(__file__).parents[1] / "train_configs/debug_model"

_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "rope_theta": 5e5}
_QWEN_3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "rope_theta": 1e6}


def _sizes(width, inner, layers, heads):
    keys = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    return dict(zip(keys, (width, inner, layers, heads), strict=True)) | {"max_position_embeddings": 131072}


# By a model's name on the hub: what the model's config.json has and the debug model's has not.
SHAPES = {
    "meta-llama/Llama-3.2-1B-Instruct": _LLAMA_3 | _sizes(2048, 8192, 16, 32) | {"tie_word_embeddings": True},
    "meta-llama/Llama-3.2-3B-Instruct": _LLAMA_3 | _sizes(3072, 8192, 28, 24) | {"tie_word_embeddings": True},
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_3 | _sizes(4096, 14336, 32, 32),
    "meta-llama/Llama-3.1-70B-Instruct": _LLAMA_3 | _sizes(8192, 28672, 80, 64),
    "meta-llama/Llama-2-7b-chat-hf": _sizes(4096, 11008, 32, 32)
    | {"vocab_size": 32000, "num_key_value_heads": 32},
    "Qwen/Qwen3-8B": _QWEN_3
    | _sizes(4096, 12288, 36, 32)
    | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_key_value_heads": 8},
    "Qwen/Qwen3-30B-A3B": _QWEN_3
    | _sizes(2048, 6144, 48, 32)
    | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "google/gemma-3-4b-it": _sizes(2560, 10240, 34, 8)
    | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "num_key_value_heads": 4}
    | {"vocab_size": 262208, "head_dim": 256, "sliding_window": 1024, "tie_word_embeddings": True},
    "google/gemma-4-E4B-it": _sizes(2560, 10240, 42, 8)
    | {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"], "num_key_value_heads": 2}
    | {"vocab_size": 262144, "head_dim": 256, "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0}
    | {"tie_word_embeddings": True},
}


def write_config(folder, shape):
    """Copy the debug model's folder, which has a tokenizer and no weights, and put `shape` in its config."""
    shutil.copytree(DEBUG_MODEL, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | shape))
    return folder


def write_model(folder, shape, dtype="BF16"):
    """Write a Hugging Face folder of that shape, whose weights are zeros: holes in sparse files."""
    write_config(folder, shape)
    args = open_source(str(folder)).args
    files, tensors = {}, defaultdict(dict)
    for name, size in trainable_shapes(args, None).items():
        if ".experts." in name:  # as transformers stores them: [experts, rows, columns]
            name, size = name.removesuffix(".weight"), (args.n_experts, size[0] // args.n_experts, size[1])
        # A file for each block, since the system refuses to map one that is larger than its memory.
        files[name] = "-".join(name.split(".")[:3]) + ".safetensors"
        tensors[files[name]][name] = size
    for file, sizes in tensors.items():
        _write_zeros(folder / file, sizes, dtype)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def _write_zeros(path, sizes, dtype):
    """Write a safetensors file of 16-bit tensors as its header alone, and extend it to its full length."""
    header, end = {}, 0
    for name, size in sizes.items():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": dtype, "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
