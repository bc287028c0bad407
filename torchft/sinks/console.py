"""A run on standard output: a progress bar on a terminal, and plain lines when piped."""

import re
import sys
import time
from datetime import timedelta
from textwrap import indent

import rich.console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from torchft.sinks.metrics import EvalMetrics, StepMetrics

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Console:
    """`first_step` is the number of steps already done: 0 for a new run."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._paced_from: tuple[int, float] | None = None
        self._bar: Progress | None = None
        terminal = rich.console.Console()
        if sys.stdout.isatty() and terminal.is_interactive:
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            self._bar = Progress(
                BarColumn(bar_width=None),
                text,
                console=terminal,
                expand=True,
                refresh_per_second=2,
                redirect_stderr=sys.stderr.isatty(),
            )
            self._task = self._bar.add_task(
                self._position(first_step), total=total_steps, completed=first_step
            )
            self._bar.start()

    def step(self, metrics: StepMetrics) -> None:
        parts = [self._position(metrics.step), f"loss {metrics.loss:.4f}"]
        if self._bar is None:
            parts += [f"grad_norm {metrics.grad_norm:.3g}", f"lr {metrics.lr:.2e}", *_named(metrics.extra)]
        parts += [f"{metrics.tokens_per_s:,.0f} tokens/s", f"{metrics.peak_memory_bytes / 2**30:.2f} GiB"]
        parts.append(f"{self._time_left(metrics)} left")
        if metrics.computed_tokens < metrics.tokens:
            parts.append(f"{1 - metrics.computed_tokens / metrics.tokens:.0%} shared")
        if metrics.mfu is not None:
            parts.append(f"MFU {metrics.mfu:.0%}")
        if metrics.skipped:
            parts.append("skipped")
        if self._bar is None:
            self._print("  ".join(parts))
        else:
            self._bar.update(self._task, completed=metrics.step, description="  ".join(parts))

    def evaluation(self, metrics: EvalMetrics) -> None:
        loss = {} if metrics.eval_loss is None else {"eval_loss": metrics.eval_loss}
        self._print("  ".join([self._position(metrics.step), *_named(loss | metrics.extra)]))
        for prompt, reply in metrics.samples.items():
            self._print(f"{indent(prompt, '  > ')}\n{indent(reply, '    ')}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _position(self, step: int) -> str:
        return f"step {step}/{self._total_steps}"

    def _time_left(self, metrics: StepMetrics) -> timedelta:
        """By the clock since the first step ended, which leaves out compiling and the opening evaluation."""
        if self._paced_from is None:
            self._paced_from = metrics.step, time.monotonic()
            pace = metrics.tokens / metrics.tokens_per_s
        else:
            step, moment = self._paced_from
            pace = (time.monotonic() - moment) / (metrics.step - step)
        return timedelta(seconds=round(pace * (self._total_steps - metrics.step)))

    def _print(self, text: str) -> None:
        # A model's reply may hold anything, and must not steer the terminal.
        text = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
        if self._bar is None:
            print(text, flush=True)
        else:
            self._bar.console.out(text, highlight=False)


def _named(values: dict[str, float]) -> list[str]:
    return [f"{name} {value:.4f}" for name, value in values.items()]
