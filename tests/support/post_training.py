"""Records, rewards and configs for the objectives beyond supervised fine-tuning."""

import zlib

import torch
from torch.distributed.tensor import DTensor

from tests.support.models import write_tiny_model
from tests.support.runs import tiny_config

STOP_IDS = [*range(0, 256, 12), 258]  # so that a random model ends some replies within a few tokens
QUESTIONS = ["Tide?", "Wind today?", "Is it late?", "Depth?", "Where to moor?", "Fog?"]
GOOD, BAD = (
    ["At noon.", "West.", "Not yet.", "Six feet.", "Pier two.", "No."],
    ["Eh?", "Go away now.", "Hm."] * 2,
)
PROMPTS = [{"prompt": question, "number": number} for number, question in enumerate(QUESTIONS)]
PAIRS = [{"prompt": q, "chosen": a, "rejected": b} for q, a, b in zip(QUESTIONS, GOOD, BAD, strict=True)]
CHATS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
LABELLED = [
    {
        "prompt": pair["prompt"],
        "completion": pair["chosen" if index % 3 else "rejected"],
        "label": index % 3 > 0,
    }
    for index, pair in enumerate(PAIRS)
]
GRPO = {"train.objective": "grpo", "grpo.generations": 4, "grpo.max_tokens": 8}
PLAIN_SGD = {"optimizer.max_grad_norm": 0.0, "schedule.kind": "constant", "schedule.warmup_steps": 0}


def write_stopping_model(folder, **changes):
    return write_tiny_model(folder, eos_token_id=STOP_IDS, **changes)


def scattered(reply, record):
    """Unequal within most groups, and equal for the first record's."""
    return zlib.crc32(reply.encode()) % 5 / 4 if record["number"] else 0.1


def length(reply, record):
    return len(reply) * bool(record["number"])


def small_config(run_dir, source, overrides):
    return tiny_config(run_dir, source, {"train.global_batch_size": 3, "train.steps": 3} | overrides)


def whole(tensor):
    """A copy of a weight or a gradient. An adapter on one shard is no DTensor."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Gradients:
    """An optimizer's factory: SGD that keeps each update's gradients by name, once `model` is set."""

    def __init__(self):
        self.updates = []

    def __call__(self, groups):
        optimizer = torch.optim.SGD(groups)
        optimizer.register_step_pre_hook(lambda *_: self.updates.append(self._read()))
        return optimizer

    def _read(self):
        weights = self.model.named_parameters()
        return {name: whole(x.grad) for name, x in weights if x.grad is not None}
