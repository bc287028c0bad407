"""`torchft train`: one process, or one rank of torchrun."""

import argparse
import logging
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from torchft.cli import exit_codes
from torchft.cli.closing import closing_lines
from torchft.cli.failure import LAUNCHER_PID, STOPPED_EARLY, report, report_error
from torchft.cli.options import add_config_argument, load_config
from torchft.cli.process import lasting_imports, reuse_host_memory
from torchft.cli.signals import on_stop_signals
from torchft.cli.streams import outliving_the_reader
from torchft.config import Config
from torchft.sinks.metrics import EvalMetrics, StepMetrics

if TYPE_CHECKING:
    from torchft.sinks.console import Console
    from torchft.train.trainer import Trainer

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)


def run(args: argparse.Namespace) -> int:
    with outliving_the_reader(), ExitStack() as stack:
        try:
            return _train(load_config(args), stack)
        except Exception as error:
            # Before the Trainer closes: that cuts the other ranks off, and may itself wait for them.
            code = report_error(error)
            stack.__exit__(*sys.exc_info())
            return code


def _train(config: Config, stack: ExitStack) -> int:
    progress = _Progress()

    def quit_unless_started(_: int) -> None:
        # Set-up has nothing to lose, and unwinding it would wait for downloads and for other ranks.
        if not progress.started:
            if sys.stderr.isatty():
                os.write(2, b"\r\x1b[K")  # erases a progress bar
            os._exit(report(STOPPED_EARLY))

    stack.enter_context(on_stop_signals(quit_unless_started))  # the Trainer takes over for its loop
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parent = int(os.environ.get(LAUNCHER_PID, os.getppid()))
        threading.Thread(target=_stop_when_orphaned, args=(parent,), daemon=True).start()

    reuse_host_memory()
    with lasting_imports():
        from torchft.train.trainer import Trainer

    trainer = stack.enter_context(Trainer(config, callbacks=[progress], handle_signals=True))
    with closing(progress):
        trainer.fit()
    finished = trainer.state == "finished"
    logger.info("%s", closing_lines(trainer.config, finished))
    return exit_codes.FINISHED if finished else exit_codes.STOPPED


class _Progress:
    """The callback that shows the run on rank 0's console."""

    def __init__(self) -> None:
        self.started = False
        self._console: Console | None = None

    def on_start(self, trainer: "Trainer") -> None:
        from torchft.sinks.console import Console

        self.started = True
        if trainer.rank == 0:
            self._console = Console(trainer.step, trainer.total_steps, lambda: trainer.stop_requested)

    def on_step(self, trainer: "Trainer", metrics: StepMetrics) -> None:
        if self._console:
            self._console.step(metrics)

    def on_eval(self, trainer: "Trainer", metrics: EvalMetrics) -> None:
        if self._console:
            self._console.evaluation(metrics)

    def on_end(self, trainer: "Trainer") -> None:
        self.close()

    def close(self) -> None:
        if self._console:
            self._console.close()


def _stop_when_orphaned(parent: int) -> None:
    """torchrun gives each rank a session of its own, so a rank would train on after torchrun is killed."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
