"""This module tracks the reasons to save a run and stop early: a signal, a request, or the clock."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

# The clock lets a phase this short end, so that a start with little time still gets somewhere.
_GRACE_SECONDS = 2
# A wrapper that forwards Ctrl-C makes one press arrive twice, within this time.
_ECHO_SECONDS = 1

_replaced_handlers: list[dict[signal.Signals, Any]] = []  # for each `handling_stop_signals` that is open
_forking = threading.local()  # holds the forking thread's signal mask


@contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` with each stop signal that this process gets. A child that it forks does not."""
    previous = {number: signal.signal(number, lambda got, _: handle(got)) for number in STOP_SIGNALS}
    _replaced_handlers.append(previous)
    try:
        yield
    finally:
        _replaced_handlers[:] = [each for each in _replaced_handlers if each is not previous]
        for number, handler in previous.items():
            signal.signal(number, handler)


def _before_fork() -> None:
    """Block the stop signals during a fork: one that reached the child before `_in_child` would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _after_fork() -> None:
    """Restore the signal mask that `_before_fork` replaced."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Give a forked child the handlers that the program had before torchft's.

    A scorer that runs generated code in a child process can then end that child with SIGTERM.
    """
    while _replaced_handlers:
        for number, handler in _replaced_handlers.pop().items():
            signal.signal(number, handler)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def is_second_ctrl_c(number: int, first_at: float) -> bool:
    """Return whether signal `number` is a second press of Ctrl-C, and not an echo of the first.

    `first_at` is when the first stop signal came, by time.monotonic().
    """
    return number == signal.SIGINT and time.monotonic() - first_at > _ECHO_SECONDS


class StopCondition:
    """A `StopCondition` holds one rank's reasons to stop. The ranks vote, since their reasons may differ."""

    def __init__(self, max_minutes: float | None) -> None:
        self.signalled = False
        self._signalled_at = 0.0
        self._requests = 0
        self._deadline = time.monotonic() + 60 * (max_minutes or float("inf"))

    @property
    def requested(self) -> bool:
        return self._requests > 0

    def request(self) -> None:
        """Ask the run to save and stop."""
        self._requests += 1

    def out_of_time(self, seconds_needed: float) -> bool:
        """Return whether work of `seconds_needed` would reach the deadline of run.max_minutes."""
        return time.monotonic() + seconds_needed >= self._deadline

    def for_phase(self, seconds_to_save: float) -> Callable[[], bool]:
        """Return a function that says whether to cut short a long phase, such as an evaluation.

        The phase begins now. A signal cuts it, and so does a request made during it, or a deadline that
        leaves only `seconds_to_save`. A program's earlier request waits for the step's end.
        """
        earlier_requests = self._requests
        began = time.monotonic()
        return lambda: (
            self.signalled
            or self._requests > earlier_requests
            or (self.out_of_time(seconds_to_save) and time.monotonic() - began > _GRACE_SECONDS)
        )

    def catching_signals(self) -> AbstractContextManager[None]:
        """Return a context in which a stop signal becomes a request to stop."""
        return handling_stop_signals(self._on_signal)

    def _on_signal(self, number: int) -> None:
        """Request a stop. A second Ctrl-C interrupts at once, without a save."""
        if not self.signalled:
            self.signalled = True
            self._signalled_at = time.monotonic()
            # From a thread, since the code that was interrupted may be in the middle of printing.
            message = f"got {signal.Signals(number).name}: saving and stopping"
            threading.Thread(target=logger.info, args=(message,)).start()
        elif is_second_ctrl_c(number, self._signalled_at):
            raise KeyboardInterrupt
        self.request()
