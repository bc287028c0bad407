"""SmolLM2's held-out loss on GSM8K after a short full fine-tuning, and the optimizer's state.

python -m benchmarks.optimizers_gsm8k gsm8k_train.jsonl gsm8k_test.jsonl [--optimizers NAME...]
"""

import argparse
import math
import tempfile
from pathlib import Path

from benchmarks.precision_gsm8k import fine_tune, read_data
from torchft.checkpoint.reader import TensorReader
from torchft.checkpoint.store import find_checkpoint
from torchft.launcher.process import reuse_host_memory

STEPS, BATCH, HELD_OUT = 50, 2, 32


def saved_size(run_dir, part):
    """The elements and the bytes of a part of the run's checkpoint."""
    reader = TensorReader(find_checkpoint(run_dir), part)
    counts = {name: math.prod(shape) for name, shape in reader.shapes.items()}
    return sum(counts.values()), sum(count * reader.dtypes[name].itemsize for name, count in counts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "adamw8bit"])
    args = parser.parse_args()
    data = read_data(args, STEPS * BATCH, HELD_OUT)
    reuse_host_memory()
    for name in args.optimizers:
        with tempfile.TemporaryDirectory() as run_dir:
            fine_tune(run_dir, name, {"train.global_batch_size": BATCH, "optimizer.name": name}, data)
            (parameters, _), (_, state) = saved_size(run_dir, "model"), saved_size(run_dir, "optimizer")
            print(f"{name:<10} {state / parameters:.3f} bytes of state a parameter", flush=True)


if __name__ == "__main__":
    main()
