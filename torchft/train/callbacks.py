"""Hooks into the loop."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torch.distributed.checkpoint.stateful import Stateful

from torchft.errors import UserError
from torchft.metrics.logger import EvalMetrics, StepMetrics

if TYPE_CHECKING:
    from torchft.train.trainer import Trainer


class Callback:
    """The hooks that a callback may have; any object with some of them will do. They run on every rank.

    One with `state_dict` and `load_state_dict` is checkpointed with the run.
    """

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first step of this process, on a resume too."""

    def on_step(self, trainer: "Trainer", metrics: StepMetrics) -> None:
        """After each step, before its evaluation and its checkpoint."""

    def on_eval(self, trainer: "Trainer", metrics: EvalMetrics) -> None:
        """After each evaluation."""

    def on_checkpoint(self, trainer: "Trainer", path: Path) -> None:
        """When a checkpoint is complete on disk, which for a background save is some steps later."""

    def on_end(self, trainer: "Trainer") -> None:
        """When the run has finished or stopped, and is saved."""


class EarlyStopping(Callback):
    """Finishes the run after `patience` evaluations in a row that fail to improve eval.best by `min_delta`.

    It only sets the keys eval.patience and eval.min_delta.
    """

    def __init__(self, patience: int = 3, min_delta: float = 0.0) -> None:
        self.config_overrides = {"eval.patience": patience, "eval.min_delta": min_delta}


def check_callbacks(callbacks: Iterable[object]) -> None:
    """Refuse a callback, or a hook of one, that would never be called."""
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for callback in callbacks:
        methods = [
            name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))
        ]
        if unknown := [name for name in methods if name not in hooks]:
            fault = f"{type(callback).__name__}.{unknown[0]} would never be called"
        elif isinstance(callback, type):
            fault = f"{callback.__name__} is a class, and a callback is an instance of one"
        elif not (isinstance(callback, Stateful) or any(hasattr(callback, name) for name in hooks)):
            fault = f"{callback!r} has no hook"
        else:
            continue
        raise UserError(f"{fault}. A callback's hooks are {', '.join(hooks)}")


def callback_states(callbacks: Iterable[object]) -> dict[str, Stateful]:
    """Checkpoint parts, named by class so that the order of different callbacks does not matter."""
    states, seen = {}, Counter[str]()
    for callback in callbacks:
        if isinstance(callback, Stateful):
            name = type(callback).__name__
            seen[name] += 1
            states[f"callback.{name}" + (f".{seen[name]}" if seen[name] > 1 else "")] = callback
    return states
