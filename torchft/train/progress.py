"""How far a run has come."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torchft.config import TrainConfig
from torchft.data.loader import Position
from torchft.engine.engine import StepResult
from torchft.errors import CheckpointError

_EVALUATION_FIELDS = (
    "eval_step",
    "eval_loss",
    "eval_score",
    "best_eval_loss",
    "start_score",
    "score_to_beat",
    "evals_without_gain",
)


@dataclass
class Progress:
    """A run's counters: its step, its position in the data, and how its evaluations have gone.

    Checkpoints store these fields. One that a checkpoint lacks keeps its default.
    """

    step: int = 0
    position: Position = field(default_factory=Position)
    skipped_steps: int = 0
    diverged_in_a_row: int = 0
    steps_without_signal: int = 0  # which had nothing to learn from, as when all rewards are equal
    loss: float | None = None  # of the last step that was not skipped
    eval_loss: float | None = None
    eval_step: int | None = None
    eval_score: float | None = None  # the figure that eval.best names, such that lower is better
    best_eval_loss: float = math.inf  # the lowest score after the start
    start_score: float = math.inf
    score_to_beat: float = math.inf  # that of the last evaluation that counted as a gain
    evals_without_gain: int = 0  # in a row
    eval_pending: bool = False  # this step's evaluation is due, and has not ended

    @property
    def fresh_eval_loss(self) -> float | None:
        """The evaluation loss, if it is that of the weights as they are."""
        return self.eval_loss if self.eval_step == self.step else None

    @property
    def fresh_score(self) -> float | None:
        """The evaluation's score, if it is that of the weights as they are."""
        return self.eval_score if self.eval_step == self.step else None

    @property
    def is_best(self) -> bool:
        """Whether the weights as they are have been evaluated, and scored the best of any trained step."""
        return math.isfinite(self.best_eval_loss) and self.fresh_score == self.best_eval_loss

    def advance(self, result: StepResult, examples: int, epoch_size: int) -> None:
        """Count a step. A skipped one counts too: its examples are spent, and the schedule moves on."""
        self.step += 1
        self.position = self.position.after(examples, epoch_size)
        self.diverged_in_a_row = self.diverged_in_a_row + 1 if result.skipped else 0
        if result.skipped:
            self.skipped_steps += 1
            return
        self.loss = result.loss
        if not result.has_signal:
            self.steps_without_signal += 1

    def evaluated(self, loss: float | None, score: float | None, min_delta: float) -> None:
        """Record this step's evaluation. It is a gain if it lowers the score by more than `min_delta`."""
        self.eval_step = self.step
        self.eval_loss = loss
        self.eval_score = score
        self.eval_pending = False
        if score is None:
            return
        if score < self.score_to_beat - min_delta:
            self.score_to_beat = score
            self.evals_without_gain = 0
        elif self.step > 0:
            self.evals_without_gain += 1
        if self.step == 0:
            self.start_score = score
        else:
            self.best_eval_loss = min(self.best_eval_loss, score)

    def forget_evaluations(self) -> None:
        """Start the search for the best step afresh, since earlier scores are no longer comparable."""
        untried = Progress()
        for name in _EVALUATION_FIELDS:
            setattr(self, name, getattr(untried, name))

    def total_steps(self, config: TrainConfig, epoch_size: int) -> int:
        """Return the run's length in steps. It counts on from here, as the batch size may change."""
        if config.steps is not None:
            return config.steps
        batch = config.global_batch_size
        last_epoch = math.ceil(config.epochs)
        in_last = max(1, math.ceil(round((config.epochs - last_epoch + 1) * epoch_size, 6)))  # examples
        epoch = self.position.epoch
        consumed = self.position.consumed
        if epoch == last_epoch:
            return self.step + math.ceil((in_last - consumed) / batch)
        between = (last_epoch - epoch - 1) * math.ceil(epoch_size / batch)
        return self.step + math.ceil((epoch_size - consumed) / batch) + between + math.ceil(in_last / batch)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if unknown := state.keys() - vars(self).keys():
            raise CheckpointError(
                f"the stored progress.{min(unknown)} is unknown to this version of torchft. Upgrade torchft"
            )
        vars(self).update(state, position=Position(**state["position"]))
