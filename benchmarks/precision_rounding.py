"""bf16-pure beside fp32 and beside torch's AdamW on bf16 weights, at a rate where the last one stalls.

python -m benchmarks.precision_rounding
"""

import json
import tempfile
from pathlib import Path

import torch

from torchft import Config, Trainer

RUNS = {
    "fp32": ("fp32", None),
    "bf16-pure": ("bf16-pure", None),
    "bf16 rounded to nearest": ("bf16-pure", lambda groups: torch.optim.AdamW(groups, fused=True)),
}
SETTINGS = {
    "train.steps": 300,
    "train.global_batch_size": 2,
    "optimizer.lr": 3e-5,
    "schedule.kind": "constant",
    "eval.every_steps": 300,
    "export.final": False,
}


def held_out_losses(folder, policy, optimizer):
    """The debug model's, before and after."""
    config = Config.from_toml("debug.toml", SETTINGS | {"run.dir": folder, "precision.policy": policy})
    with Trainer(config, optimizer=optimizer) as trainer:
        trainer.fit()
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["eval_loss"] for record in records if "eval_loss" in record]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, run in RUNS.items():
            before, after = held_out_losses(Path(scratch) / name, *run)
            print(f"{name:<24} held-out loss {before:.4f} -> {after:.4f}", flush=True)


if __name__ == "__main__":
    main()
