"""Timing a run's steps, without the time that goes on evaluations and checkpoints between them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class StepClock:
    """A step's time is the wall clock's since the step before it ended, minus the pauses."""

    def __init__(self) -> None:
        self._step_began = 0.0
        self.slowest_step = 0.0  # in seconds. It is 0 until this process has taken a step

    def start(self) -> None:
        self._step_began = time.perf_counter()

    def end_step(self) -> float:
        """Return the seconds that the step took, and start timing the next."""
        now = time.perf_counter()
        seconds = now - self._step_began
        self._step_began = now
        self.slowest_step = max(self.slowest_step, seconds)
        return seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out of the present step's."""
        began = time.perf_counter()
        yield
        self._step_began += time.perf_counter() - began
