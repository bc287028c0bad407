"""SmolLM2's held-out loss on GSM8K before and after a short run, with and without a narrower format.

python -m benchmarks.precision_gsm8k nf4|fp8 gsm8k_train.jsonl gsm8k_test.jsonl
"""

import argparse
import json
import tempfile
from pathlib import Path

from torchft import Config, Trainer
from torchft.launcher.process import reuse_host_memory

BATCH = 4
LORA = {"adapter.rank": 16, "optimizer.lr": 1e-3}
BF16, FP8 = {"precision.policy": "bf16-mixed"}, {"precision.policy": "fp8-mixed"}
# The steps, the held-out examples, and each run's settings.
COMPARISONS = {
    "nf4": (16, 32, {"lora": LORA, "qlora": LORA | {"model.quantize": "nf4"}}),
    "fp8": (10, 16, {"lora bf16": LORA | BF16, "lora fp8": LORA | FP8, "full bf16": BF16, "full fp8": FP8}),
}


class PrintLoss:
    def __init__(self, method):
        self._method = method

    def on_eval(self, trainer, metrics):
        print(f"{self._method:<10} step {metrics.step:>2}  held-out loss {metrics.eval_loss:.4f}", flush=True)


def first_records(file, count):
    return [json.loads(line) for line in file.read_bytes().splitlines()[:count]]


def read_data(args, examples, held_out):
    return {
        "train_data": first_records(args.train, examples),
        "eval_data": first_records(args.test, held_out),
    }


def fine_tune(run_dir, name, settings, data):
    values = {
        "run": {"dir": run_dir},
        "model": {"source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"prompt": "{question}", "completion": "{answer}"},
        "train": {"global_batch_size": BATCH},
        "precision": {"policy": "fp32"},
        "export": {"final": False},
    }
    with Trainer(Config.from_dict(values, settings), callbacks=[PrintLoss(name)], **data) as trainer:
        trainer.fit()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    args = parser.parse_args()
    steps, held_out, runs = COMPARISONS[args.comparison]
    data = read_data(args, steps * BATCH, held_out)
    reuse_host_memory()
    for name, settings in runs.items():
        with tempfile.TemporaryDirectory() as run_dir:
            fine_tune(run_dir, name, settings, data)


if __name__ == "__main__":
    main()
