"""Runs a part in a simulated process of its own."""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from simulated_gpu.environment import environment

ROOT = Path(__file__).parents[2]


class PartFailed(Exception):
    """The run ended in an error, such as out of memory. The message is the end of its output."""


def run_part(part):
    """What measure.py counted."""
    with tempfile.TemporaryDirectory(prefix="simulated-") as scratch:
        result = Path(scratch, "result.json")
        variables = environment(part.card, ranks=part.ranks) | {"TORCHFT_CACHE": f"{scratch}/cache"}
        variables["PYTHONPATH"] += f":{ROOT}"
        command = [sys.executable, "-m", "benchmarks.simulated.measure", json.dumps(asdict(part)), result]
        process = subprocess.run(
            command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if process.returncode:
            raise PartFailed(f"exit code {process.returncode}:\n{process.stdout[-6000:]}")
        return json.loads(result.read_text())
