"""Sends a run's metrics to its files and to the configured dashboards."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from torchft.config import LogConfig
from torchft.errors import ConfigError
from torchft.sinks.dashboards import Dashboard, TensorBoard, WeightsAndBiases
from torchft.sinks.journal import EVENTS_FILE, METRICS_FILE, Journal, Record
from torchft.sinks.metrics import EvalMetrics, StepMetrics

logger = logging.getLogger("torchft.metrics")


@dataclass
class Sinks:
    _metrics: Journal
    _events: Journal
    _dashboards: list[Dashboard]
    _opened: ExitStack

    def step(self, metrics: StepMetrics) -> None:
        self._write("train", _flatten(metrics))
        logger.info("step %d: loss %.4f, %.0f tokens/s", metrics.step, metrics.loss, metrics.tokens_per_s)

    def evaluation(self, metrics: EvalMetrics) -> None:
        self._write("eval", _flatten(metrics))
        if metrics.eval_loss is not None:
            logger.info("step %d: eval_loss %.4f", metrics.step, metrics.eval_loss)
        for dashboard in self._dashboards if metrics.samples else []:
            dashboard.samples(metrics.step, metrics.samples)

    def event(self, kind: Literal["checkpoint", "resume"], step: int) -> None:
        self._events.append({"step": step, "event": kind})

    def sync(self) -> None:
        """Put the steps so far on disk, so that no checkpoint is ahead of its metrics."""
        self._metrics.sync()
        for dashboard in self._dashboards:
            dashboard.flush()

    def close(self) -> None:
        self._opened.close()

    def _write(self, group: str, record: Record) -> None:
        self._metrics.append(record)
        scalars = {
            f"{group}/{name.removeprefix('eval_')}": float(value)
            for name, value in record.items()
            if name not in ("step", "samples")
        }
        for dashboard in self._dashboards:
            dashboard.scalars(record["step"], scalars)


def _flatten(metrics: StepMetrics | EvalMetrics) -> Record:
    """The fields that have a value, then the objective's own, which never displace one."""
    fields = asdict(metrics)
    extra = fields.pop("extra")
    if isinstance(metrics, EvalMetrics):
        extra = {f"eval_{name.removeprefix('eval_')}": value for name, value in extra.items()}
    record = {name: value for name, value in fields.items() if value not in (None, {})}
    return record | {f"objective_{name}" if name in fields else name: value for name, value in extra.items()}


def check_sinks(config: LogConfig) -> None:
    """Refuse a dashboard whose package is missing, before any slow work."""
    for key, package in [("tensorboard", "tensorboard"), ("wandb_project", "wandb")]:
        if getattr(config, key) and find_spec(package) is None:
            raise ConfigError(f"log.{key} needs a package that is missing: pip install {package}")


def open_sinks(config: LogConfig, run_dir: Path, settings: Mapping[str, Any], step: int) -> Sinks:
    """For the first rank. `step` is the step resumed from, or 0: anything recorded after it is dropped."""
    check_sinks(config)
    with ExitStack() as opened:
        metrics = opened.enter_context(closing(Journal(run_dir / METRICS_FILE, step)))
        events = opened.enter_context(closing(Journal(run_dir / EVENTS_FILE, step)))
        dashboards: list[Dashboard] = []
        if config.tensorboard:
            dashboards.append(opened.enter_context(closing(TensorBoard(run_dir, step))))
        if config.wandb_project:
            wandb = WeightsAndBiases(config.wandb_project, run_dir, settings, step)
            dashboards.append(opened.enter_context(closing(wandb)))
        return Sinks(metrics, events, dashboards, opened.pop_all())
