"""Telling a slow rank from a lost one."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchft.errors import TrainingError
from torchft.ranks import Ranks

_BEAT_SECONDS = 0.1
_WAKE = signal.SIGURG  # ignored by default, so a late one does no harm


@contextmanager
def pulse(ranks: Ranks) -> Iterator[None]:
    """Keep `ranks` busy with short collectives from a thread, until every rank has left the block.

    The timeout then applies to each beat, and not to the block.
    """
    done = threading.Event()
    failures: list[RuntimeError] = []
    can_wake = threading.current_thread() is threading.main_thread()

    def beat() -> None:
        try:
            while ranks.any(not done.wait(_BEAT_SECONDS))[0]:
                pass
        except RuntimeError as error:
            failures.append(error)
            # The block may be waiting for a file lock that a frozen rank holds. Only a signal ends that.
            while can_wake and not done.wait(_BEAT_SECONDS):
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def raise_if_lost() -> None:
        if failures:
            raise TrainingError("another rank has died or fallen silent") from failures[0]

    def wake(*_: object) -> None:
        if failures and not done.is_set():
            done.set()
            raise_if_lost()

    previous = signal.signal(_WAKE, wake) if can_wake else None
    thread = threading.Thread(target=beat, name="torchft-pulse", daemon=True)
    thread.start()
    try:
        yield
        done.set()
        thread.join()
        raise_if_lost()
    finally:
        done.set()  # an interrupt leaves without waiting for the others
        if can_wake:
            signal.signal(_WAKE, previous)
