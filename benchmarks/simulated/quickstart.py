"""Trains quickstart.toml on a simulated card with values and on the CPU, and compares the first losses."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.full_size.parts import PartFailed
from simulated_gpu.environment import environment
from torchft.metrics.json_lines import read_json_lines

STEPS = 5
TOLERANCE = 0.02


def first_losses(variables, overrides):
    """The first losses of the whole run, which is then ended, and what it printed."""
    with tempfile.TemporaryDirectory(prefix="simulated-") as scratch:
        folder, log, losses = Path(scratch, "run"), Path(scratch, "log"), []
        command = [sys.executable, "-u", "-m", "torchft", "train", "--config", "quickstart.toml"]
        for key, value in (overrides | {"run.dir": str(folder)}).items():
            command += [f"--{key}", value if isinstance(value, str) else json.dumps(value)]
        with log.open("w") as file, subprocess.Popen(command, env=variables, stdout=file, stderr=file) as run:
            try:
                while len(losses) < STEPS:
                    time.sleep(1)
                    has_ended = run.poll() is not None
                    losses = [
                        line["loss"] for line in read_json_lines(folder / "metrics.jsonl") if "loss" in line
                    ]
                    if has_ended and len(losses) < STEPS:
                        raise PartFailed(f"it ended after {len(losses)} steps:\n{log.read_text()[-6000:]}")
            finally:
                run.kill()
        return losses[:STEPS], log.read_text().splitlines()


def run_and_print(card, overrides):
    """Returns whether all is as it should be."""
    print(f"quickstart.toml, on 1 x simulated {card} with values", flush=True)
    try:
        found, log = first_losses(environment(card, values=True), overrides)
        expected, _ = first_losses(os.environ | {"CUDA_VISIBLE_DEVICES": ""}, overrides)
    except PartFailed as error:
        print(f"  FAULT: {error}")
        return False
    error = max(abs(a / b - 1) for a, b in zip(found, expected, strict=True))
    faults = [line for line in log if "failed its check" in line or line.startswith("simulated GPU:")]
    if not any(line.startswith("layout: 1 x cuda") for line in log):
        faults.append("it did not train on the card")
    if not error <= TOLERANCE:
        faults.append(f"the losses are over {TOLERANCE:.0%} apart")
    lines = [line for line in log if line.startswith(("precision:", "layout:", "kernels:"))]
    lines.append("losses on the card: " + ", ".join(f"{loss:.4f}" for loss in found))
    lines.append("losses on the CPU:  " + ", ".join(f"{loss:.4f}" for loss in expected))
    lines.append(f"at most {error:.2%} apart")
    for line in lines + [f"FAULT: {fault}" for fault in faults]:
        print(f"  {line}")
    return not faults
