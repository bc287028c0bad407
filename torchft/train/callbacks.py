"""The public classes for callbacks. `hooks.py` calls them."""

from pathlib import Path

from torchft.metrics.logger import EvalMetrics, StepMetrics
from torchft.train.hooks import SetsKeys
from torchft.train.trainer import Trainer


class Callback:
    """The hooks that a callback may have; any object with some of them will do. They run on every rank.

    One with `state_dict` and `load_state_dict` is checkpointed with the run.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Before the first step of this process, on a resume too."""

    def on_step(self, trainer: Trainer, metrics: StepMetrics) -> None:
        """After each step, before its evaluation and its checkpoint."""

    def on_eval(self, trainer: Trainer, metrics: EvalMetrics) -> None:
        """After each evaluation."""

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        """When a checkpoint is complete on disk, which for a background save is some steps later."""

    def on_end(self, trainer: Trainer) -> None:
        """When the run has finished or stopped, and is saved."""


class EarlyStopping(Callback, SetsKeys):
    """Finishes the run after `patience` evaluations in a row that fail to improve eval.best by `min_delta`.

    It only sets the keys eval.patience and eval.min_delta.
    """

    def __init__(self, patience: int = 3, min_delta: float = 0.0) -> None:
        self.config_overrides = {"eval.patience": patience, "eval.min_delta": min_delta}
