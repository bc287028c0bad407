"""How long a sequence fits.

python -m benchmarks.long_sequences                            # measured on the CPU, with a narrow model
python -m benchmarks.long_sequences llama-3.1-8b/config.json   # the planner's estimates, and their traces
"""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks import planner, planner_trace
from benchmarks.fake_step import read_args
from benchmarks.tensor_memory import tensor_memory
from tests.support.ranks import run_ranks
from torchft import Config, Trainer
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.precision import resolve_policy

GIB = 2**30
NARROW = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 4}
NARROW |= {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 2**14}
# A config, the GPUs and their GiB, and the length to trace.
TABLE = [
    ("llama8b_qlora.toml", 1, 7, 2048),
    ("llama8b_128k.toml", 8, 80, 131_072),
    ("llama8b_128k.toml", 8, 80, 1_000_000),
    ("llama8b_qlora.toml", 1, 24, 131_072),
    ("llama8b_qlora.toml", 1, 80, 500_000),
]


def step_peak(folder, length, overrides, ranks=1, largest_tile=1024):
    """The fullest rank's peak of tensors made in a LoRA step over one sequence."""
    one = {"data.max_seq_len": length, "train.global_batch_size": 1, "train.steps": 1, "adapter.rank": 4}
    config = planner.small_config(folder, NARROW, one | overrides)

    def measure():
        with (
            patch.dict("torchft.model.recompute.LARGEST_TILE", cpu=largest_tile),
            Trainer(config, train_data=planner.full_length_records(config)[:1]) as trainer,
            tensor_memory() as memory,
        ):
            return next(memory.peak for _ in trainer.steps())

    return max(run_ranks(ranks, measure))


def at_context_1_and_4(folder, length):
    settings = {"parallel.recompute": "none"}
    return [step_peak(folder / str(n), length, settings | {"parallel.context": n}, n) for n in (1, 4)]


def without_and_with_tiles(folder, length):
    """Within a block: less the inputs of the blocks before it."""
    settings = {"parallel.recompute": "full", "parallel.keep_attention": False}
    inputs = (NARROW["num_hidden_layers"] - 1) * length * NARROW["hidden_size"] * 4
    return [
        step_peak(folder / str(tile), length, settings | {"train.micro_batch_tokens": tile}, 1, tile) - inputs
        for tile in (length, length // 8)
    ]


def measure(length=8192):
    with tempfile.TemporaryDirectory() as scratch:
        for compare in at_context_1_and_4, without_and_with_tiles:
            before, after = compare(Path(scratch, compare.__name__), length)
            name = compare.__name__.replace("_", " ")
            print(f"{name}: {before / 2**20:.1f} and {after / 2**20:.1f} MiB, {before / after:.2f} times")


def traces(args):
    for name, gpus, gib, length in TABLE:
        config = Config.from_toml(name, {"data.max_seq_len": length, "precision.policy": "bf16-mixed"})
        if config.adapter and length > 2048:  # a second micro-batch would double the trace's time
            config = config.replace({"train.global_batch_size": 1})
        plan = Plan.of(
            Job(config, args, resolve_policy(config.precision, "cpu"), gpus, "cuda", length, gib * GIB)
        )
        print(f"{name} on {gpus} x {gib} GiB: at most {plan.longest_sequence:,} tokens. Of {length:,}:")
        yield planner_trace.compare(config, args, gpus, gib * GIB)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_config", type=Path, nargs="?", help="Llama 3.1 8B's config.json")
    file = parser.parse_args().model_config
    return planner.report(traces(read_args(file))) if file else measure()


if __name__ == "__main__":
    raise SystemExit(main())
