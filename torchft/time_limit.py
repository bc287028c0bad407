"""A time limit for a call that cannot be interrupted, such as a request to a host that never answers."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1


def call_with_time_limit(
    action: Callable[[], T], seconds: float, *, progress_at: Callable[[], float] | None = None
) -> T:
    """Return the result of `action()`, or raise TimeoutError if it has not returned within `seconds`.

    `progress_at` gives the time.monotonic() of the action's latest sign of life, such as a chunk of a
    download. With it, the limit applies to a silence and not to the whole call. An action that is given up
    on is not stopped: it goes on in a daemon thread, which does not keep the process alive.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(action())
        except Exception as error:
            result.set_exception(error)

    started_at = time.monotonic()
    threading.Thread(target=run, daemon=True).start()
    while not wait([result], _POLL_SECONDS).done:
        silent_since = max(started_at, progress_at()) if progress_at else started_at
        if time.monotonic() - silent_since > seconds:
            raise TimeoutError(f"no answer for {seconds:g} s")
    return result.result()
