"""As benchmarks.planner, for runs that have a teacher, or that sample and have a KL reference.

python -m benchmarks.planner_objectives
"""

import tempfile
from itertools import product
from pathlib import Path

from benchmarks.planner import METHODS, SHAPE, full_length_records, report, small_config
from benchmarks.tensor_memory import tensor_memory
from tests.support.models import write_tiny_model
from tests.support.ranks import run_ranks
from torchft import Trainer

WIDE = {"vocab_size": 8192}
# A prompt and its reply have 32 tokens, so that micro-batches are full.
GRPO = {"train.objective": "grpo", "grpo.beta": 0.1, "grpo.max_tokens": 30, "grpo.generations": 8}


def planned_and_measured(config):
    """The worst case: prompts are short, and the replies of random weights run to their limit."""
    options = {"train_data": full_length_records(config)}
    if config.needs.sampling:
        prompts = [{"input_ids": [token, token]} for token in range(16)]
        options = {"train_data": prompts, "rewards": [lambda reply, _: sum(map(ord, reply))]}
    with tensor_memory() as memory, Trainer(config, **options) as trainer:
        memory.peak = 0
        return trainer._run.plan.peak_bytes, max(memory.peak for _ in trainer.steps())


def variants(folder):
    teacher = write_tiny_model(
        folder / "teacher", **SHAPE | WIDE | {"hidden_size": 256, "intermediate_size": 1024}
    )
    distill = {"train.objective": "distill", "distill.teacher": str(teacher)}
    return {
        "distill": (WIDE, distill),
        "distill-nf4": (WIDE, distill | {"distill.quantize": "nf4", "distill.divergence": "reverse"}),
        "grpo": ({}, GRPO),
    }


def compare(folder, cases, ranks, methods=("full", "LoRA")):
    configs = {
        f"{name}, {method}, {ranks} ranks": small_config(
            folder / f"{name}-{method}-{ranks}", shape, overrides | METHODS[method]
        )
        for (name, (shape, overrides)), method in product(cases.items(), methods)
    }
    found = run_ranks(ranks, lambda: list(map(planned_and_measured, configs.values())))
    return [(name, *max(by_rank)) for name, *by_rank in zip(configs, *found, strict=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cases = variants(Path(scratch))
        raise SystemExit(report(row for ranks in (1, 2) for row in compare(Path(scratch), cases, ranks)))
