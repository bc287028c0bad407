"""Where the command line shows the library's log."""

import logging
import os
import sys


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because a progress bar swaps it to print above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_logs() -> None:
    """Print the log as plain lines, on the first rank alone."""
    logger = logging.getLogger("torchft")
    logger.handlers = [_Handler() if os.environ.get("RANK", "0") == "0" else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.getChild("metrics").setLevel(logging.WARNING)  # the console shows them
