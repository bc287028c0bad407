"""Handling the stop signals for as long as a command runs."""

import atexit
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchft.train.stopping import STOP_SIGNALS


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda got, _: handle(got)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            # Python takes a second to unload torch, and a signal then would replace the exit code.
            atexit.register(signal.signal, number, signal.SIG_IGN)
            signal.signal(number, handler)
