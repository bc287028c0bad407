"""The planner's estimate beside the measured peak of tensor memory, over a grid of small real runs.

python -m benchmarks.planner [VARIANT...]
"""

import argparse
import json
import random
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.tensor_memory import tensor_memory
from tests.support.ranks import run_ranks
from torchft import Config, Trainer
from torchft.config.config import shipped_configs
from torchft.formats.source import open_source
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.precision import resolve_policy

TOLERANCE = 0.1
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
# Each is run for every method, with recomputation off and on, on 1 and 2 ranks.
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


def small_config(folder, shape, overrides):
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
    """The planner's worst case: every sequence at the limit, and every token supervised."""
    draw = random.Random(0).choices
    return [{"input_ids": draw(range(256), k=config.data.max_seq_len)} for _ in range(16)]


def estimate(config, ranks):
    args, policy = open_source(config.model.source).args, resolve_policy(config.precision, "cpu")
    return Plan.of(Job(config, args, policy, ranks, "cpu", config.data.max_seq_len, 2**40)).peak_bytes


def measure(config):
    """This rank's peak from the start of the run to the end of its last step."""
    with tensor_memory() as memory, Trainer(config, train_data=full_length_records(config)) as trainer:
        memory.peak = 0  # not the kernels' start-up checks, which outweigh a model this small
        return max(memory.peak for _ in trainer.steps())


def compare(folder, variant, ranks, recomputes=("none", "full")):
    """A row for each method and recomputation: its name, the estimate and the measured peak."""
    shape, overrides = VARIANTS[variant]
    configs = {
        f"{variant}, {method}, recompute {recompute}, {ranks} ranks": small_config(
            folder / f"{method}-{recompute}",
            shape,
            overrides | METHODS[method] | {"parallel.recompute": recompute},
        )
        for method, recompute in product(METHODS, recomputes)
    }
    peaks = run_ranks(ranks, lambda: [measure(config) for config in configs.values()])
    return [
        (name, estimate(config, ranks), max(measured))
        for (name, config), *measured in zip(configs.items(), *peaks, strict=True)
    ]


def report(rows):
    """Print the rows, and return the exit code."""
    errors = []
    for name, estimated, measured in rows:
        errors.append(estimated / measured - 1)
        sizes = f"planned {estimated / 2**20:9.1f} MiB  measured {measured / 2**20:9.1f} MiB"
        print(f"{name:<56}{sizes}  {errors[-1]:+.1%}", flush=True)
    print(f"{len(errors)} runs, from {min(errors):+.1%} to {max(errors):+.1%}")
    return int(max(map(abs, errors)) > TOLERANCE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), help=", ".join(VARIANTS))
    cases = product(parser.parse_args().variants, (1, 2))
    with tempfile.TemporaryDirectory() as scratch:
        return report(row for n, case in enumerate(cases) for row in compare(Path(scratch) / str(n), *case))


if __name__ == "__main__":
    raise SystemExit(main())
