"""Calls a user's code, such as a scorer, so that a stop neither waits for it nor trusts what it returned."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from torchft.distributed.ranks import WAKE, Ranks

# Between two attempts to end code that has caught the first, or is cleaning up after it.
_INSIST_SECONDS = 1


class Interrupted(Exception):
    """`Interrupted` ends a long phase, such as an evaluation, because the run is to stop."""


class _Abandoned(BaseException):
    """`_Abandoned` is raised inside the user's code to end it. An `except Exception` does not catch it."""


def call_stoppably(work: Callable[[], None], ranks: Ranks, check_stop: Callable[[], None]) -> None:
    """Call `work` on every rank, however long it takes. If it fails on one, all raise its error.

    If the run is to stop meanwhile, all ranks leave `work` and raise `Interrupted`. That comes before any
    result or error of `work`: Ctrl-C also reaches the programs that a scorer runs, and so falsifies it.
    `work` stays on the caller's thread, since scorers often set time limits with `signal.alarm`.
    """
    failure = None
    is_stopping = threading.Event()

    def watch() -> None:
        """Wake the main thread if the run is to stop. The heartbeat's thread calls this."""
        try:
            check_stop()
        except Interrupted:
            is_stopping.set()
            signal.pthread_kill(threading.main_thread().ident or 0, WAKE)

    with ranks.slow_phase(on_beat=watch), _abandoning_when(is_stopping):
        try:
            _users_code(work)
        except (Exception, _Abandoned) as error:
            failure = error
    check_stop()
    with ranks.sync_errors():
        if failure:
            raise failure


def _users_code(work: Callable[[], None]) -> None:
    """Call `work`. This frame marks the part of the stack in which `_Abandoned` is sure to be caught."""
    work()


@contextmanager
def _abandoning_when(is_stopping: threading.Event) -> Iterator[None]:
    """Handle the signal WAKE by raising `_Abandoned` in the user's code, once `is_stopping` is set.

    Only a signal ends a wait in the main thread. Other threads cannot handle one, so there this does nothing.
    This lets a run stop without waiting for a user's slow scorer.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heartbeats_handler = signal.getsignal(WAKE)
    next_attempt = 0.0

    def on_wake(number: int, frame: FrameType | None) -> None:
        """Raise `_Abandoned` if the run is stopping and the signal has interrupted the user's code."""
        nonlocal next_attempt
        if callable(heartbeats_handler):  # it raises if another rank is lost
            heartbeats_handler(number, frame)
        while frame and frame.f_code is not _users_code.__code__:
            frame = frame.f_back
        if frame and is_stopping.is_set() and time.monotonic() >= next_attempt:
            next_attempt = time.monotonic() + _INSIST_SECONDS
            raise _Abandoned

    signal.signal(WAKE, on_wake)
    try:
        yield
    finally:
        signal.signal(WAKE, heartbeats_handler)
