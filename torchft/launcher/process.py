"""This module has the process-wide settings, which the command line may change but the library must not."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from torchft.train.stopping import STOP_SIGNALS, handling_stop_signals, is_second_ctrl_c

# The numbers of two parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def reuse_host_memory() -> None:
    """Cut page faults: give large tensors huge pages, and make glibc keep freed memory for the next one."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it at its first allocation
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)  # smaller blocks come from the heap, where they are reused
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # the heap never shrinks


@contextmanager
def freeze_gc_after_imports() -> Iterator[None]:
    """Keep the garbage collector from scanning torch's many objects, during the import and afterwards."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` with each stop signal during the block, and ignore those that come as Python exits."""
    with handling_stop_signals(handle):
        try:
            yield
        finally:
            for number in STOP_SIGNALS:
                # Python takes a second to unload torch, and a signal then would replace the exit code.
                atexit.register(signal.signal, number, signal.SIG_IGN)


def exit_within(seconds: float, code: int) -> None:
    """End the process with `code` after `seconds`, if it has not exited by then.

    Python's own exit waits for all threads and child processes, and one of those may hang.
    """
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()


class _UnbreakableStream:
    """An output stream that discards what is written to it once a write has failed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        """Run a write or a flush. If that fails, point the stream's descriptor at /dev/null."""
        try:
            action()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


@contextmanager
def ignore_broken_pipes() -> Iterator[None]:
    """Discard output once the pipe closes: Ctrl-C on `torchft train | tee log` ends tee before the save."""
    with redirect_stdout(_UnbreakableStream(sys.stdout)), redirect_stderr(_UnbreakableStream(sys.stderr)):
        yield


class StoppedEarly(BaseException):
    """Raised by a stop signal while no ranks run, to end a wait at the rendezvous.

    It is a BaseException, so that `except Exception` does not catch it.
    """


class StopRequest:
    """The launcher's record of a stop signal, which the agent forwards to the ranks."""

    def __init__(self) -> None:
        self.ranks_running = False
        self.signal: int | None = None
        self.force = False  # Ctrl-C came after an earlier request
        self._since = 0.0

    def handle(self, number: int) -> None:
        """Record the signal `number`. With no ranks running there is nothing to save, so raise at once."""
        if self.signal is None:
            self.signal = number
            self._since = time.monotonic()
            if not self.ranks_running:
                raise StoppedEarly
        elif is_second_ctrl_c(number, self._since):
            self.force = True
