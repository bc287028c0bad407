"""Distillation: the student learns a frozen teacher's next-token distribution at each supervised token.

loss = kl_weight * temperature² * KL + (1 - kl_weight) * cross-entropy
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchft.config import DistillConfig
from torchft.data.token_use import find_token_use
from torchft.errors import ConfigError, ModelError
from torchft.model.batch import MicroBatch
from torchft.model.head import Head
from torchft.objectives.base import Algorithm, Inputs
from torchft.pretrained.spec import ModelSpec
from torchft.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_NEVER = -1e30  # a logit of probability 0. It is finite, so that a difference of two is not NaN
_WAYS_ON = "Choose a teacher of the same family, or train on its replies from `torchft generate`"

# From a slice of a micro-batch's targets to the teacher's logits there, [targets in the slice, vocabulary].
TeacherLogits = Callable[[slice], Tensor]


class DistillationObjective:
    """The distillation loss, averaged over tokens. Both models' logits exist only a chunk at a time.

    `teacher` gives a micro-batch's `TeacherLogits`. `left_out`, [the teacher's vocabulary], marks the rows
    of its head that are not a token of both models.
    """

    def __init__(
        self, config: DistillConfig, teacher: Callable[[MicroBatch], TeacherLogits], left_out: Tensor
    ) -> None:
        self._config = config
        self._teacher = teacher
        self._left_out = left_out

    def weights(self, supervised_tokens: np.ndarray) -> np.ndarray:
        return supervised_tokens

    def __call__(self, batch: MicroBatch, head: Head) -> dict[str, Tensor]:
        config = self._config
        teacher_logits = self._teacher(batch)
        kl = head.sum_over_logits(lambda logits, targets: self._divergence(logits, teacher_logits(targets)))
        sums = {"loss": config.kl_weight * config.temperature**2 * kl, "kl": kl}
        if config.kl_weight < 1 or not torch.is_grad_enabled():  # an evaluation always shows it
            sums["cross_entropy"] = head.loss_sum()
            sums["loss"] = sums["loss"] + (1 - config.kl_weight) * sums["cross_entropy"]
        return sums

    def _divergence(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Return the KL divergence at each target, [targets], from logits of shape [targets, vocabulary]."""
        columns = min(student_logits.shape[1], teacher_logits.shape[1])  # further ones are padding

        def log_probs(logits: Tensor) -> Tensor:
            cooled = logits[:, :columns] / self._config.temperature
            return cooled.masked_fill_(self._left_out[:columns], _NEVER).log_softmax(-1)

        student = log_probs(student_logits)
        teacher = log_probs(teacher_logits)
        if self._config.divergence == "forward":
            return (teacher.exp() * (teacher - student)).sum(-1)
        return (student.exp() * (student - teacher)).sum(-1)


class Distillation(Algorithm):
    """Each step runs the teacher on the data's own examples, inside the student's forward pass."""

    @classmethod
    def teacher_spec(cls, inputs: Inputs) -> ModelSpec:
        """Return the description of the model that teaches."""
        assert inputs.teacher_spec
        return inputs.teacher_spec

    @classmethod
    def check(cls, inputs: Inputs) -> dict[str, Any]:
        """Refuse a teacher whose logits would not mean what the student's do."""
        teacher = cls.teacher_spec(inputs)
        differing = _differing_tokens(teacher, inputs.tokenizer)
        unshared = teacher.tokenizer.vocab_size - len(_shared_ids(teacher, inputs.tokenizer))
        if unshared > 0:
            logger.info(f"{unshared:,} of the teacher's tokens are not the student's, and are not taught")

        # Prefixes are shared by the student's rule.
        has_other_rope = inputs.spec and teacher.args.long_rope_after not in (
            None,
            inputs.spec.args.long_rope_after,
        )
        if has_other_rope and inputs.config.train.share_prefixes:
            raise ConfigError("distill.teacher has a LongRoPE of its own: set train.share_prefixes = false")

        misread = find_token_use(inputs.datasets.train, differing).anywhere if differing else set()
        if misread:
            fault = (
                f"the data has {differing[min(misread)]}, and distill.teacher would misread it: the id "
                f"{min(misread)} is not that token for the teacher"
            )
            if not inputs.is_resumed:
                raise ModelError(f"{fault}. {_WAYS_ON}")
            logger.warning(f"{fault}. The run goes on, since it has begun")
        return {}

    def make_objective(self) -> DistillationObjective:
        teacher = self.teacher_spec(self.inputs)
        # Left out are also the ids past the student's tokens, which it could learn but never decode.
        left_out = torch.ones(teacher.args.vocab_size, dtype=torch.bool)
        left_out[_shared_ids(teacher, self.inputs.tokenizer)] = False
        return DistillationObjective(
            self.config.distill, self._teacher_logits, left_out.to(self.engine.loader.device)
        )

    @torch.no_grad()
    def _teacher_logits(self, batch: MicroBatch) -> TeacherLogits:
        """Run the teacher's blocks on a micro-batch, and return a function for its logits."""
        assert self.other_models.teacher
        # FSDP leaves the teacher's output layer gathered, so its head serves until the student's backward.
        head: Head = self.other_models.teacher.module(batch, lambda _, head: head)
        return head.logits_of


def _shared_ids(teacher: ModelSpec, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that are the same token for the teacher and for the student's `tokenizer`."""
    theirs = teacher.tokenizer.backend.get_vocab()
    return [id_ for token, id_ in tokenizer.backend.get_vocab().items() if theirs.get(token) == id_]


def _differing_tokens(teacher: ModelSpec, tokenizer: Tokenizer) -> dict[int, str]:
    """Return the student's special tokens whose ids mean something else to the teacher, by id.

    Models of one family may name their reserved special tokens differently. Any other difference is refused.
    """
    ours = tokenizer.backend.get_vocab()
    theirs = teacher.tokenizer.backend.get_vocab()
    differing = sorted((id_, token) for token, id_ in ours.items() if theirs.get(token) != id_)
    reserved = {token.content for token in tokenizer.specials} - set(tokenizer.user_tokens)
    for id_, token in differing:
        if token not in reserved or id_ >= teacher.args.vocab_size:
            found = f"is {theirs[token]}" if token in theirs else "is missing"
            raise ModelError(
                f"distill.teacher must have the student's vocabulary, and {len(differing):,} tokens differ: "
                f"{token!r} is {id_} for the student, and {found} for {teacher.source.name}. {_WAYS_ON}"
            )
    return dict(differing)
