"""How far tokenizing has come: a bar on a terminal, and otherwise a line in the log now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


@contextmanager
def show_progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with how much of `total` is done. It is silent if the log is."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            bar.console.show_cursor()  # a process that is killed could not bring it back
            task = bar.add_task("tokenizing", total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    last = time.monotonic()

    def log_line(done: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            log.info("tokenizing: %d%%", 100 * done // total)

    yield log_line
