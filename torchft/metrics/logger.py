"""What a run reports, and the logger that writes it to metrics.jsonl and the dashboards."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from torchft.config import Config, LogConfig
from torchft.errors import ConfigError, StorageError
from torchft.metrics.dashboards import Dashboard, MLflow, TensorBoard, WeightsAndBiases
from torchft.run_dir import State

logger = logging.getLogger("torchft.metrics")

METRICS_FILE = "metrics.jsonl"
EVENTS_FILE = "events.jsonl"
ROLLOUTS_FILE = "rollouts.jsonl"

Record = dict[str, Any]


@dataclass(frozen=True)
class StepMetrics:
    """One optimizer step, over all ranks."""

    step: int  # from 1
    epoch: int  # from 1
    loss: float
    grad_norm: float  # before clipping
    lr: float
    examples: int
    tokens: int  # before prefix sharing
    supervised_tokens: int
    computed_tokens: int  # after prefix sharing
    tokens_per_s: float
    peak_memory_bytes: int
    skipped: bool = False  # the loss or gradient was not finite, so the weights were left alone
    mfu: float | None = None  # where the device's peak FLOP/s is known
    loss_scale: float | None = None
    extra: dict[str, float] = field(default_factory=dict)  # the objective's own, such as reward_margin
    # By layer: the tokens of its busiest expert, over those of its average one.
    expert_load: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class EvalMetrics:
    """One evaluation, after `step` steps."""

    step: int
    eval_loss: float | None  # None without held-out data, or where that has only prompts
    extra: dict[str, float] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)  # the reply to each of eval.prompts

    def score(self, metric: str) -> float | None:
        """The figure that eval.best names, such that lower is better."""
        value = self.eval_loss if metric == "loss" else self.extra.get(metric)
        return None if value is None else as_score(metric, value)


def as_score(metric: str, value: float) -> float:
    """Checkpoints take the lowest score as the best. This also turns a score back into its figure."""
    return value if metric.partition("_")[0] == "loss" else 0.0 - value


class MetricsLogger:
    """For rank 0 only. `step` is the step resumed from, or 0: anything recorded after it is dropped.

    With `eval_pending`, so is that step's evaluation, which is about to be taken again.
    """

    def __init__(self, config: Config, step: int, eval_pending: bool = False) -> None:
        def is_kept(record: Record) -> bool:
            return step > 0 and record["step"] <= step

        def is_kept_metric(record: Record) -> bool:
            return is_kept(record) and not (eval_pending and record["step"] == step and "loss" not in record)

        run_dir = Path(config.run.dir)
        self.state: State = "failed"  # as the dashboards will show the run once this is closed
        self._dashboards: list[Dashboard] = []
        with ExitStack() as stack:
            self._metrics = stack.enter_context(closing(JsonLines(run_dir / METRICS_FILE, is_kept_metric)))
            self._events = stack.enter_context(closing(JsonLines(run_dir / EVENTS_FILE, is_kept)))
            if config.needs.sampling:
                self._rollouts = stack.enter_context(closing(JsonLines(run_dir / ROLLOUTS_FILE, is_kept)))
            if config.log.tensorboard:
                self._dashboards.append(stack.enter_context(closing(TensorBoard(run_dir, step))))
            if config.log.wandb_project:
                wandb = WeightsAndBiases(config.log.wandb_project, run_dir, config, step)
                self._dashboards.append(stack.enter_context(closing(wandb)))
            if config.log.mlflow_experiment:
                mlflow = MLflow(config.log.mlflow_experiment, run_dir, config, step, lambda: self.state)
                self._dashboards.append(stack.enter_context(closing(mlflow)))
            self._stack = stack.pop_all()

    def write(self, metrics: StepMetrics | EvalMetrics) -> Record:
        """Append a line, and return it."""
        record = _flatten(metrics)
        self._metrics.append(record)
        self._show(record, record)
        if isinstance(metrics, StepMetrics):
            logger.info("step %d: loss %.4f, %.0f tokens/s", metrics.step, metrics.loss, metrics.tokens_per_s)
            return record
        if metrics.eval_loss is not None:
            logger.info("step %d: eval_loss %.4f", metrics.step, metrics.eval_loss)
        for dashboard in self._dashboards if metrics.samples else []:
            dashboard.samples(metrics.step, metrics.samples)
        return record

    def amend(self, record: Record, values: Record) -> None:
        """Add values to a record that was already written for the newest step."""
        record.update(values)
        self._metrics.rewrite_newest()
        self._show(record, values)

    def rollouts(self, records: list[Record]) -> None:
        """Some of the replies that a step has sampled."""
        for record in records:
            self._rollouts.append(record)

    def event(self, kind: Literal["checkpoint", "resume", "new_eval"], step: int) -> None:
        self._events.append({"step": step, "event": kind})

    def sync(self) -> None:
        """Put the steps so far on disk, so that no checkpoint is ahead of its metrics."""
        self._metrics.sync()
        for dashboard in self._dashboards:
            dashboard.flush()

    def close(self) -> None:
        self._stack.close()

    def _show(self, record: Record, values: Record) -> None:
        group = "train" if "loss" in record else "eval"
        scalars = {
            f"{group}/{name.removeprefix('eval_')}": float(value)
            for name, value in values.items()
            if name not in ("step", "samples")
        }
        for dashboard in self._dashboards:
            dashboard.scalars(record["step"], scalars)


def _flatten(metrics: StepMetrics | EvalMetrics) -> Record:
    """The fields that are set, plus the objective's metrics, which are renamed if their names clash."""
    fields = asdict(metrics)
    extra = fields.pop("extra")
    fields |= {f"expert_load_{layer}": load for layer, load in fields.pop("expert_load", {}).items()}
    if isinstance(metrics, EvalMetrics):
        extra = {f"eval_{name.removeprefix('eval_')}": value for name, value in extra.items()}
    record = {name: value for name, value in fields.items() if value not in (None, {})}
    return record | {f"objective_{name}" if name in fields else name: value for name, value in extra.items()}


def check_dashboards(config: LogConfig) -> None:
    """Refuse a dashboard whose package is missing, before any slow work."""
    for key, package in {
        "tensorboard": "tensorboard",
        "wandb_project": "wandb",
        "mlflow_experiment": "mlflow",
    }.items():
        if getattr(config, key) and find_spec(package) is None:
            raise ConfigError(f"log.{key} needs a package that is missing: pip install {package}")


def read_json_lines(path: Path) -> list[Record]:
    """The records of a file that may be missing, or end in a partly written line."""
    return [record for record, _ in _records(path)]


def evaluations(run_dir: Path) -> list[Record]:
    """A run's evaluations since its held-out data or eval.best last changed: those that can be compared."""
    changes = [
        each["step"] for each in read_json_lines(run_dir / EVENTS_FILE) if each.get("event") == "new_eval"
    ]
    records = (record for record, _ in _records(run_dir / METRICS_FILE))
    return [each for each in records if "loss" not in each and each["step"] > max(changes, default=-1)]


def _records(path: Path) -> Iterator[tuple[Record, int]]:
    """Each whole record, and the offset at which it ends, before its newline."""
    start = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            end, start = start + len(line.rstrip()), start + len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record, end


class JsonLines:
    """A file of records in step order. Opening it drops all after the last one that `is_kept`."""

    def __init__(self, path: Path, is_kept: Callable[[Record], bool]) -> None:
        self.path = path
        with self._writing():
            kept = max((end for record, end in _records(path) if is_kept(record)), default=0)
            path.touch()
            self._file = path.open("r+b")
            self._file.seek(self._file.truncate(kept))
            self._file.write(b"\n" if kept else b"")
            self._file.flush()
        self._newest: list[Record] = []  # the records of the newest step
        self._newest_start = 0

    def append(self, record: Record) -> None:
        if not self._newest or self._newest[0]["step"] != record["step"]:
            self._newest, self._newest_start = [], self._file.tell()
        self._newest.append(record)
        self._write([record])

    def rewrite_newest(self) -> None:
        with self._writing():
            self._file.seek(self._newest_start)
            self._write(self._newest)
            self._file.truncate()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._writing():
            self._file.close()

    def _write(self, records: list[Record]) -> None:
        # JSON has no NaN or Infinity, and strict readers refuse Python's spelling of them.
        finite = [
            {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
            for record in records
        ]
        with self._writing():
            self._file.write("".join(json.dumps(record) + "\n" for record in finite).encode())
            self._file.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError.writing(self.path, error) from error
