"""This module times the steps of TRL's trainers, for the benchmarks that compare with them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from transformers import TrainerCallback


class StepClock(TrainerCallback):
    """A `StepClock` is a callback that times each step by `now`, such as `time.perf_counter`."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._moments: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._moments.append(self._now())

    on_train_begin = on_step_end

    @property
    def seconds(self) -> list[float]:
        """The time that each step took."""
        return [end - start for start, end in pairwise(self._moments)]
