"""Process-wide settings. The command line may change these, but the library must not."""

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


def reuse_host_memory() -> None:
    """Fewer page faults: large tensors get huge pages, and glibc keeps freed memory for the next tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it at its first allocation
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's parameter numbers
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, -1)  # never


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
    with handling_stop_signals(handle):
        try:
            yield
        finally:
            for number in STOP_SIGNALS:
                # Python takes a second to unload torch, and a signal then would replace the exit code.
                atexit.register(signal.signal, number, signal.SIG_IGN)


def exit_within(seconds: float, code: int) -> None:
    """End the process if Python's own exit takes longer. That waits for all threads and child processes."""
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()


class _UnbreakableStream:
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
    """Aborts a waiting rendezvous. A BaseException, so that `except Exception` does not catch it."""


class StopRequest:
    """On a signal, exits at once if no ranks are running. Otherwise records the signal to forward it."""

    def __init__(self) -> None:
        self.ranks_running = False
        self.signal: int | None = None
        self.force = False  # Ctrl-C came after an earlier request
        self._since = 0.0

    def handle(self, number: int) -> None:
        if self.signal is None:
            self.signal, self._since = number, time.monotonic()
            if not self.ranks_running:
                raise StoppedEarly
        elif is_second_ctrl_c(number, self._since):
            self.force = True
