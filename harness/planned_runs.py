"""Small real runs on a CPU whose peak of tensor memory is measured, to hold the planner against."""

import json
import random
from itertools import product
from unittest.mock import patch

from harness.ranks import run_ranks
from harness.shapes import write_model
from harness.tensor_memory import tensor_memory
from torchft import Config, Trainer
from torchft.config.config import shipped_configs
from torchft.formats.source import open_source
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.precision import resolve_policy

SHAPE = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
METHODS = {"full": {}, "LoRA": {"adapter.rank": 8}, "QLoRA": {"adapter.rank": 8, "model.quantize": "nf4"}}
_RESHARD = {"parallel.reshard_after_forward": True}
_SHORT = {"data.max_seq_len": 32, "train.micro_batch_tokens": 32}  # weights outweigh activations
_EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
}
_GEMMA = {"model_type": "gemma3_text", "head_dim": 32, "sliding_window": 64, "sliding_window_pattern": 2}
# Supervised runs, each as its changes to SHAPE and its config's overrides.
VARIANTS = {
    "fp32": ({}, {}),
    "mixed": ({}, {"precision.policy": "bf16-mixed", **_RESHARD}),
    "fp32-short": ({"tie_word_embeddings": True}, _SHORT | _RESHARD),
    "mixed-short": ({}, {"precision.policy": "bf16-mixed", **_SHORT}),
    "pure-one-batch": ({}, {"precision.policy": "bf16-pure", "train.global_batch_size": 2, **_RESHARD}),
    "wide-vocabulary": (
        {"vocab_size": 16384, "tie_word_embeddings": True},
        {"precision.policy": "bf16-mixed"},
    ),
    "experts": (_EXPERTS, {"precision.policy": "bf16-mixed"}),
    "gemma": (_GEMMA, {"precision.policy": "bf16-mixed"}),
}
_WIDE = {"vocab_size": 8192}
_TEACHER = SHAPE | _WIDE | {"hidden_size": 256, "intermediate_size": 1024}
_DISTILL = {"train.objective": "distill"}
# Runs that hold a second model, in the same form.
OBJECTIVES = {
    "distill": (_WIDE, _DISTILL),
    "distill-nf4": (_WIDE, _DISTILL | {"distill.quantize": "nf4", "distill.divergence": "reverse"}),
    # A prompt and its reply have 32 tokens, so that micro-batches are full.
    "grpo": ({}, {"train.objective": "grpo", "grpo.beta": 0.1, "grpo.max_tokens": 30, "grpo.generations": 8}),
}
# A model whose activations on a long sequence outweigh its weights.
NARROW = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 224,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2**14,
}


def small_config(folder, shape, overrides):
    """Write a random model of SHAPE, changed by `shape`, and return the config of two steps on it."""
    debug_model = shipped_configs() / "debug_model"
    folder.mkdir(parents=True, exist_ok=True)
    settings = json.loads((debug_model / "config.json").read_text()) | SHAPE | shape
    del settings["architectures"]
    (folder / "config.json").write_text(json.dumps(settings))
    values = {
        "run": {"dir": str(folder / "run")},
        "model": {"source": str(folder), "tokenizer": str(debug_model), "init": "random"},
        "data": {"max_seq_len": 256, "train_on": "all", "cache_dir": str(folder / "cache")},
        "train": {"steps": 2, "global_batch_size": 8, "micro_batch_tokens": 512, "share_prefixes": False},
        "export": {"final": False},
    }
    return Config.from_dict(values, overrides)


def full_length_records(config):
    """Make the planner's worst case: every sequence at the limit, and every token supervised."""
    draw = random.Random(0).choices
    return [{"input_ids": draw(range(256), k=config.data.max_seq_len)} for _ in range(16)]


def estimate(config, ranks):
    """Return the planner's peak for the config in bytes, on a device with memory to spare."""
    args, policy = open_source(config.model.source).args, resolve_policy(config.precision, "cpu")
    return Plan.of(Job(config, args, policy, ranks, "cpu", config.data.max_seq_len, 2**40)).peak_bytes


def planned_and_measured(config):
    """Train in the planner's worst case. Return the run's own plan and this rank's peak, in bytes."""
    options = {"train_data": full_length_records(config)}
    if config.needs.sampling:
        # Prompts are short, and the replies of random weights run to their limit.
        prompts = [{"input_ids": [token, token]} for token in range(16)]
        options = {"train_data": prompts, "rewards": [lambda reply, _: sum(map(ord, reply))]}
    with tensor_memory() as memory, Trainer(config, **options) as trainer:
        memory.peak = 0  # not the kernels' start-up checks, which outweigh a model this small
        return trainer._resolved.plan.peak_bytes, max(memory.peak for _ in trainer.steps())


def compare_variant(folder, variant, ranks, recomputes=("none", "full")):
    """Run one of VARIANTS by each method and recomputation. A row is a name, the estimate and the peak."""
    shape, overrides = VARIANTS[variant]
    configs = {
        f"{variant}, {method}, recompute {recompute}, {ranks} ranks": small_config(
            folder / f"{method}-{recompute}",
            shape,
            overrides | METHODS[method] | {"parallel.recompute": recompute},
        )
        for method, recompute in product(METHODS, recomputes)
    }
    return _compare(configs, ranks)


def compare_objective(folder, objective, ranks, methods=("full", "LoRA")):
    """Run one of OBJECTIVES by each method. A row is a name, the estimate and the peak."""
    shape, overrides = OBJECTIVES[objective]
    if overrides["train.objective"] == "distill":
        overrides = overrides | {"distill.teacher": str(write_model(folder / "teacher", _TEACHER))}
    configs = {
        f"{objective}, {method}, {ranks} ranks": small_config(
            folder / method, shape, overrides | METHODS[method]
        )
        for method in methods
    }
    return _compare(configs, ranks)


def _compare(configs, ranks):
    """Train each named config on `ranks` new processes, and give the fullest rank's row for each."""
    by_rank = run_ranks(ranks, lambda: [planned_and_measured(config) for config in configs.values()])
    return [(name, *max(found)) for name, *found in zip(configs, *by_rank, strict=True)]


def step_peak(folder, length, overrides, ranks=1, largest_tile=1024):
    """Measure the fullest rank's peak of the tensors made in a LoRA step over one long sequence."""
    one = {"data.max_seq_len": length, "train.global_batch_size": 1, "train.steps": 1, "adapter.rank": 4}
    config = small_config(folder, NARROW, one | overrides)

    def measure():
        with (
            patch.dict("torchft.model.recompute.LARGEST_TILE", cpu=largest_tile),
            Trainer(config, train_data=full_length_records(config)[:1]) as trainer,
            tensor_memory() as memory,
        ):
            return next(memory.peak for _ in trainer.steps())

    return max(run_ranks(ranks, measure))


def at_context_1_and_4(folder, length):
    """Measure a rank's activations without context parallelism, and with it over 4 ranks."""
    settings = {"parallel.recompute": "none"}
    return [step_peak(folder / str(n), length, settings | {"parallel.context": n}, n) for n in (1, 4)]


def without_and_with_tiles(folder, length):
    """Measure the peak within a recomputed block, whole and in 8 tiles, less the earlier blocks' inputs."""
    settings = {"parallel.recompute": "full", "parallel.keep_attention": False}
    inputs = (NARROW["num_hidden_layers"] - 1) * length * NARROW["hidden_size"] * 4
    return [
        step_peak(folder / str(tile), length, settings | {"train.micro_batch_tokens": tile}, 1, tile) - inputs
        for tile in (length, length // 8)
    ]
