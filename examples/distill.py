"""A custom objective: teach a student the next-token distribution of a teacher with the same tokenizer.

python examples/distill.py TEACHER RUN_DIR
"""

import sys

import torch
import torch.nn.functional as F

from torchft import Config, Trainer, load_model


class Distillation:
    """The KL divergence from the teacher, averaged over the supervised tokens."""

    def __init__(self, teacher):
        self.teacher = teacher

    def weights(self, supervised_tokens):
        return supervised_tokens

    def __call__(self, batch, head):
        with torch.no_grad():
            wanted = self.teacher(batch).float().log_softmax(-1)  # a row for each target

        def divergence(logits, targets):
            return F.kl_div(logits.log_softmax(-1), wanted[targets], log_target=True, reduction="none").sum(
                -1
            )

        return {"loss": head.sum_over_logits(divergence)}


config = Config.from_toml("debug.toml", overrides={"run.dir": sys.argv[2]})
with Trainer(config, objective=Distillation(load_model(sys.argv[1]))) as trainer:
    for metrics in trainer.steps():
        if trainer.rank == 0:
            print(f"step {metrics.step}: divergence {metrics.loss:.4f}")
