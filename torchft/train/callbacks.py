"""This module has the public classes for callbacks. `hooks.py` calls them."""

from pathlib import Path

from torchft.metrics.logger import EvalMetrics, StepMetrics
from torchft.train.hooks import SetsKeys
from torchft.train.trainer import Trainer


class Callback:
    """`Callback` lists the hooks that a callback may have; any object with some of them will do.

    The hooks run on every rank. A callback with `state_dict` and `load_state_dict` is checkpointed with the
    run.
    """

    def on_start(self, trainer: Trainer) -> None:
        """This hook runs before the first step of this process, on a resume too."""

    def on_step(self, trainer: Trainer, metrics: StepMetrics) -> None:
        """This hook runs after each step, before its evaluation and its checkpoint."""

    def on_eval(self, trainer: Trainer, metrics: EvalMetrics) -> None:
        """This hook runs after each evaluation."""

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        """This hook runs when a checkpoint is complete on disk: for a background save, some steps later."""

    def on_end(self, trainer: Trainer) -> None:
        """This hook runs when the run has finished or stopped, and is saved."""


class EarlyStopping(Callback, SetsKeys):
    """Finishes the run after `patience` evaluations in a row that fail to improve eval.best by `min_delta`.

    It only sets the keys eval.patience and eval.min_delta.
    """

    def __init__(self, patience: int = 3, min_delta: float = 0.0) -> None:
        self.config_overrides = {"eval.patience": patience, "eval.min_delta": min_delta}
