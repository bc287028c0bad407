"""SmolLM2's held-out loss on GSM8K before and after a short LoRA run, with a plain base and an NF4 one.

python -m benchmarks.precision_nf4 gsm8k_train.jsonl gsm8k_test.jsonl
"""

import argparse
import json
import tempfile
from pathlib import Path

from torchft import Config, Trainer
from torchft.cli.process import reuse_host_memory

METHODS = {"lora": None, "qlora": "nf4"}
STEPS, BATCH, HELD_OUT = 16, 4, 32


class PrintLoss:
    def __init__(self, method):
        self._method = method

    def on_eval(self, trainer, metrics):
        print(f"{self._method:<6} step {metrics.step:>2}  held-out loss {metrics.eval_loss:.4f}", flush=True)


def first_records(file, count):
    return [json.loads(line) for line in file.read_bytes().splitlines()[:count]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    data = {
        "train_data": first_records(args.train, STEPS * BATCH),
        "eval_data": first_records(args.test, HELD_OUT),
    }
    reuse_host_memory()
    for method in args.methods:
        with tempfile.TemporaryDirectory() as run_dir:
            values = {
                "run": {"dir": run_dir},
                "model": {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantize": METHODS[method]},
                "adapter": {"rank": 16},
                "data": {"prompt": "{question}", "completion": "{answer}"},
                "train": {"global_batch_size": BATCH},
                "optimizer": {"lr": 1e-3},
                "precision": {"policy": "fp32"},
                "export": {"final": False},
            }
            with Trainer(Config.from_dict(values), callbacks=[PrintLoss(method)], **data) as trainer:
                trainer.fit()


if __name__ == "__main__":
    main()
