"""Models and data that need no download."""

import json
import random

import torch
from safetensors.torch import save_file

from benchmarks.gpu.job import ROOT, read_lines
from harness.shapes import SHAPES, write_config

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SEQUENCES = 4  # in a step of fixed length
MAX_TOKENS = 4096
SHIPPED_CHATS = ROOT / "train_configs/data/harbour_train.jsonl"

_POSITIONS = {"max_position_embeddings": 8192}
LLAMA_8B = SHAPES["meta-llama/Llama-3.1-8B-Instruct"] | _POSITIONS
LLAMA_3B = SHAPES["meta-llama/Llama-3.2-3B-Instruct"] | _POSITIONS
QWEN3_30B_A3B = SHAPES["Qwen/Qwen3-30B-A3B"] | _POSITIONS
GEMMA_3_4B = SHAPES["google/gemma-3-4b-it"] | _POSITIONS
# What a tiny job adds to the debug model, so that it still has experts or a window that slides.
TINY = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2},
}
# Its heads are as wide as 8B's, so that it runs the same attention kernels.
SMALL = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 8192,
}


def write_model(job, shape):
    """The debug model's folder, with another shape. A tiny job takes only the shape's family."""
    if job.tiny:
        family = {key: shape[key] for key in ("model_type", "architectures") if key in shape}
        shape = family | TINY.get(shape.get("model_type"), {})
    return write_config(job.path("model"), shape)


def write_weights(folder):
    """Random bf16 weights for an untied model, drawn on the device and saved a block at a time."""
    config = json.loads((folder / "config.json").read_text())
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    shards = [{"model.embed_tokens": [vocab, width], "model.norm": [width], "lm_head": [vocab, width]}]
    for layer in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{layer}.{name}": shape for name, shape in block.items()})

    def draw(shape):
        weight = torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)
        return (weight.normal_(0, 0.02) if len(shape) == 2 else weight).cpu()

    files = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weights = {f"{name}.weight": draw(shape) for name, shape in shard.items()}
        save_file(weights, folder / file, {"format": "pt"})
        files |= dict.fromkeys(weights, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    torch.cuda.empty_cache()


def random_tokens(job, steps):
    """[steps, sequences, length]. First tokens differ, so that no prefix is shared."""
    shape = (steps, SEQUENCES, 32 if job.tiny else MAX_TOKENS)
    tokens = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    tokens[:, :, 0] = torch.arange(SEQUENCES)
    return tokens


def write_records(job, records):
    file = job.path("data.jsonl")
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(file)


def write_tokens(job, steps):
    return write_records(
        job, ({"input_ids": ids} for ids in random_tokens(job, steps).flatten(0, 1).tolist())
    )


def write_chats(job, count):
    """The shipped chats, joined into longer ones: a few exchanges each, with a long tail of lengths."""
    shipped, generator = [record["messages"] for record in read_lines(SHIPPED_CHATS)], random.Random(0)

    def exchange():
        joined = 1 if job.tiny else min(1 + int(generator.lognormvariate(0.5, 0.9)), 8)
        return [
            {"role": turns[0]["role"], "content": " ".join(turn["content"] for turn in turns)}
            for turns in zip(*generator.sample(shipped, joined), strict=True)
        ]

    def chat():
        return [turn for _ in range(generator.randint(1, 2 if job.tiny else 4)) for turn in exchange()]

    return write_records(job, ({"messages": chat()} for _ in range(count)))


def system_prompt(job):
    """Some 1,500 bytes of the shipped replies."""
    replies = " ".join(record["messages"][-1]["content"] for record in read_lines(SHIPPED_CHATS))
    return f"Answer like this. {replies}"[: 200 if job.tiny else 1500]
