"""What context parallelism and tiles save, measured on the CPU with a narrow model.

python -m benchmarks.long_sequences
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks import planner
from benchmarks.tensor_memory import tensor_memory
from tests.support.ranks import run_ranks
from torchft import Trainer

NARROW = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 4}
NARROW |= {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 2**14}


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


if __name__ == "__main__":
    measure()
