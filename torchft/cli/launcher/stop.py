"""The launcher's side of a stop signal."""

import signal
import time

from torchft.cli.failure import STOPPED_EARLY, Ending


class JobEnded(BaseException):
    """Leaves torchrun's agent from wherever it is. Not an Exception, which code on the way would catch."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class StopRequest:
    """Ends the launcher at once while it has no ranks, and otherwise keeps the signal for them."""

    def __init__(self) -> None:
        self.ranks_running = False
        self.signal: int | None = None
        self.impatient = False  # Ctrl-C came after an earlier request
        self._since = 0.0

    def handle(self, number: int) -> None:
        if self.signal is None:
            self.signal, self._since = number, time.monotonic()
            if not self.ranks_running:
                raise JobEnded(STOPPED_EARLY)
        # A wrapper that forwards Ctrl-C makes one press arrive twice.
        elif number == signal.SIGINT and time.monotonic() - self._since > 1:
            self.impatient = True
