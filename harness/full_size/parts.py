"""The full-size jobs, and how one is started: each shipped GPU config on its own hardware, and a few more."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

from simulated_gpu.environment import environment

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "train_configs"

_HARDWARE = re.compile(r"Planned for (\d+) GPUs? of (\d+ GB(?: with bf16)?)")
_CARDS = {"80 GB": "H100", "40 GB": "A100-40", "24 GB": "4090", "16 GB with bf16": "4080", "16 GB": "T4"}


@dataclass(frozen=True)
class Part:
    """One job: a config, the simulated hardware that runs it, and what to count."""

    config: str
    card: str = "H100"
    ranks: int = 1
    overrides: dict = field(default_factory=dict)
    measure: str = "steps"  # the function of measure.py that runs it
    steps: int = 3
    varied: bool = False  # whether records have chat-like lengths, and not all the longest
    shared_prefix: int = 0  # how many tokens all records begin with
    lists_kernels: bool = False  # whether one more step is taken, to count each kernel's bytes
    on_paper: bool = False  # whether it is the LoRA step that paper.py has rates for


def config_part(file):
    """A config on the card and the number of ranks that its header names, or None if it names none."""
    match = _HARDWARE.search(Path(file).read_text())
    return match and Part(str(file), _CARDS[match[2]], int(match[1]))


_LORA = str(CONFIGS / "llama8b_lora.toml")
_FOUR_RECORDS = {"train.global_batch_size": 4}
_LONG = {"data.max_seq_len": 131_072, "train.global_batch_size": 1}
# Without grouped queries, attention's copies of a shared prefix's keys and values set the peak.
_UNGROUPED_HEADS = {
    "model.source": "meta-llama/Llama-2-7b-chat-hf",
    "train.global_batch_size": 9,
    "train.micro_batch_tokens": 4608,
    "parallel.recompute": "full",
}
_GRPO = {
    "train.objective": "grpo",
    "train.global_batch_size": 32,
    "grpo.generations": 8,
    "grpo.max_tokens": 64,
    "data.max_seq_len": 512,
}

PARTS = {file.name: part for file in sorted(CONFIGS.glob("*.toml")) if (part := config_part(file))} | {
    "lora": Part(_LORA, overrides=_FOUR_RECORDS, lists_kernels=True, on_paper=True),
    "fp8": Part(
        _LORA, overrides=_FOUR_RECORDS | {"precision.policy": "fp8-mixed"}, lists_kernels=True, on_paper=True
    ),
    "long": Part(str(CONFIGS / "llama8b_qlora.toml"), "4090", overrides=_LONG),
    "shared-prefix": Part(_LORA, overrides=_UNGROUPED_HEADS, shared_prefix=4032),
    "generation": Part(_LORA, overrides={"eval.prompts": ["Hi"]}, measure="generation"),
    "grpo": Part(_LORA, overrides=_GRPO, measure="grpo"),
}


class PartFailed(Exception):
    """The run ended in an error, such as out of memory. The message is the end of its output."""


def run_part(part):
    """Run the part in a simulated process of its own, and return what measure.py counted there."""
    with tempfile.TemporaryDirectory(prefix="simulated-") as scratch:
        result = Path(scratch, "result.json")
        variables = environment(part.card, ranks=part.ranks) | {"TORCHFT_CACHE": f"{scratch}/cache"}
        variables["PYTHONPATH"] += f":{ROOT}"
        command = [sys.executable, "-m", "harness.full_size.measure", json.dumps(asdict(part)), result]
        process = subprocess.run(
            command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if process.returncode:
            raise PartFailed(f"exit code {process.returncode}:\n{process.stdout[-6000:]}")
        return json.loads(result.read_text())
