"""Opening a teacher, and checking that its logits mean what the student's do."""

import logging
from typing import TYPE_CHECKING

import torch

from torchft.config import DistillConfig
from torchft.data.dataset import Dataset
from torchft.data.token_use import find_token_use
from torchft.errors import ConfigError, ModelError, UserError
from torchft.model.build import FrozenModel, check_policy
from torchft.objectives.distillation import DistillationObjective
from torchft.pretrained.saved_model import SavedModel, open_saved
from torchft.pretrained.spec import ModelSpec
from torchft.tokenizer.tokenizer import Tokenizer
from torchft.train.frozen import load_frozen
from torchft.train.method import Method

if TYPE_CHECKING:
    from torchft.train.build import Run

logger = logging.getLogger(__name__)

_WAYS_ON = "Choose a teacher of the same family, or train on its replies from `torchft generate`"


class Distillation(Method):
    objective: DistillationObjective
    teacher: FrozenModel

    def __init__(self, run: "Run") -> None:
        with run.world.ranks.slow_phase():
            self._saved, self.teacher = open_teacher(run.config.distill)
            self._differing = _differing_tokens(self._saved.spec, run.tokenizer)
            check_policy(run.policy, self.teacher.args, run.world.device)
        # Left out are also the ids past the student's tokens, which it could learn but never decode.
        shared = sorted(set(run.tokenizer.backend.get_vocab().values()) - self._differing.keys())
        if (unshared := self._saved.spec.tokenizer.vocab_size - len(shared)) > 0:
            logger.info(f"{unshared:,} of the teacher's tokens are not the student's, and are not taught")
        left_out = torch.ones(self.teacher.args.vocab_size, dtype=torch.bool)
        left_out[shared] = False
        super().__init__(run, DistillationObjective(run.config.distill, left_out.to(run.world.device)))
        # Prefixes are shared by the student's rule.
        long_after = self.teacher.args.long_rope_after
        if (
            run.args
            and long_after not in (None, run.args.long_rope_after)
            and run.config.train.share_prefixes
        ):
            raise ConfigError("distill.teacher has a LongRoPE of its own: set train.share_prefixes = false")

    def open_data(self) -> dict[str, Dataset]:
        run = self._run
        used = find_token_use(run.datasets.train, self._differing).anywhere if self._differing else set()
        if used:
            fault = (
                f"the data has {self._differing[min(used)]}, and distill.teacher would misread it: the id "
                f"{min(used)} is not that token for the teacher"
            )
            if run.saved is None:
                raise ModelError(f"{fault}. {_WAYS_ON}")
            logger.warning(f"{fault}. The run goes on, since it has begun")
        return super().open_data()

    def load(self) -> dict[str, str]:
        logger.info(
            "teacher: %s",
            self._saved.checkpoint.path if self._saved.checkpoint else self._saved.spec.source.name,
        )
        self.objective.teacher, fingerprint = load_frozen(
            self._run, self.teacher, lambda: self._saved.weights
        )
        return {"the weights of distill.teacher": fingerprint}


def open_teacher(config: DistillConfig) -> tuple[SavedModel, FrozenModel]:
    """Its small files only."""
    assert config.teacher
    try:
        saved = open_saved(
            config.teacher, overrides={"model.revision": config.revision} if config.revision else {}
        )
    except UserError as error:
        raise type(error)(f"distill.teacher: {error}") from None
    own = saved.spec.config
    return saved, FrozenModel(saved.spec.args, bool(config.quantize or own.model.quantize), own.adapter)


def _differing_tokens(teacher: ModelSpec, tokenizer: Tokenizer) -> dict[int, str]:
    """The student's special tokens whose ids mean something else to the teacher. Any other is refused.

    Models of one family may name their reserved special tokens differently.
    """
    ours, theirs = tokenizer.backend.get_vocab(), teacher.tokenizer.backend.get_vocab()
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
