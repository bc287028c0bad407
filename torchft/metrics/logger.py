"""What a run reports, and the logger that writes it to metrics.jsonl and the dashboards."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from torchft.config import Config, LogConfig
from torchft.errors import ConfigError
from torchft.metrics.dashboards import Dashboard, MLflow, TensorBoard, WeightsAndBiases
from torchft.metrics.json_lines import JsonLines, Record, read_json_lines
from torchft.run_dir import State

logger = logging.getLogger("torchft.metrics")

METRICS_FILE = "metrics.jsonl"
EVENTS_FILE = "events.jsonl"
ROLLOUTS_FILE = "rollouts.jsonl"


@dataclass(frozen=True)
class StepMetrics:
    """`StepMetrics` describes one optimizer step, over all ranks."""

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
    """`EvalMetrics` holds the results of one evaluation, which was taken after `step` steps."""

    step: int
    eval_loss: float | None  # None without held-out data, or where that has only prompts
    extra: dict[str, float] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)  # the reply to each of eval.prompts

    def score(self, metric: str) -> float | None:
        """Return a metric as a score, of which lower is better. It is None if it was not measured."""
        value = self.eval_loss if metric == "loss" else self.extra.get(metric)
        return None if value is None else as_score(metric, value)


def as_score(metric: str, value: float) -> float:
    """Turn a metric's value into a score, of which lower is better: all but losses are negated.

    The same call turns a score back into the metric's value.
    """
    return value if metric.partition("_")[0] == "loss" else 0.0 - value  # `-value` would make -0.0


class MetricsLogger:
    """A `MetricsLogger` writes a run's metrics, events and rollouts to their files and to the dashboards.

    Only rank 0 has one. `step` is the step that the run resumes from, or 0, and anything recorded after it is
    dropped. With `eval_pending`, so is that step's evaluation, which is about to be taken again.
    """

    def __init__(self, config: Config, step: int, eval_pending: bool = False) -> None:
        def is_kept(record: Record) -> bool:
            return step > 0 and record["step"] <= step

        def is_kept_metric(record: Record) -> bool:
            is_taken_again = eval_pending and record["step"] == step and _is_evaluation(record)
            return is_kept(record) and not is_taken_again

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
        """Append a line to metrics.jsonl, show it on the dashboards, and return it for `amend`."""
        record = _flatten(metrics)
        self._metrics.append(record)
        self._show(record, record)
        if isinstance(metrics, StepMetrics):
            logger.info("step %d: loss %.4f, %.0f tokens/s", metrics.step, metrics.loss, metrics.tokens_per_s)
            return record
        if metrics.eval_loss is not None:
            logger.info("step %d: eval_loss %.4f", metrics.step, metrics.eval_loss)
        if metrics.samples:
            for dashboard in self._dashboards:
                dashboard.samples(metrics.step, metrics.samples)
        return record

    def amend(self, record: Record, values: Record) -> None:
        """Add values to a record that was already written for the newest step."""
        record.update(values)
        self._metrics.rewrite_newest()
        self._show(record, values)

    def rollouts(self, records: list[Record]) -> None:
        """Append some of the replies that a step has sampled to rollouts.jsonl."""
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
        """Send `values`, which are fields of `record`, to the dashboards, as train/NAME or eval/NAME."""
        group = "eval" if _is_evaluation(record) else "train"
        scalars = {
            f"{group}/{name.removeprefix('eval_')}": float(value)
            for name, value in values.items()
            if name not in ("step", "samples")
        }
        for dashboard in self._dashboards:
            dashboard.scalars(record["step"], scalars)


def _flatten(metrics: StepMetrics | EvalMetrics) -> Record:
    """Return a line of metrics.jsonl: the fields that are set, and beside them the objective's own metrics.

    One of those that has a field's name becomes objective_NAME.
    """
    fields = asdict(metrics)
    extra = fields.pop("extra")
    fields |= {f"expert_load_{layer}": load for layer, load in fields.pop("expert_load", {}).items()}
    if isinstance(metrics, EvalMetrics):
        extra = {f"eval_{name.removeprefix('eval_')}": value for name, value in extra.items()}
    record = {name: value for name, value in fields.items() if value not in (None, {})}
    return record | {f"objective_{name}" if name in fields else name: value for name, value in extra.items()}


def check_dashboards(config: LogConfig) -> None:
    """Refuse a dashboard whose package is missing, before any slow work."""
    packages = {"tensorboard": "tensorboard", "wandb_project": "wandb", "mlflow_experiment": "mlflow"}
    for key, package in packages.items():
        if getattr(config, key) and find_spec(package) is None:
            raise ConfigError(f"log.{key} needs a package that is missing: pip install {package}")


def evaluations(run_dir: Path) -> list[Record]:
    """Read a run's comparable evaluations: those since its held-out data or eval.best last changed."""
    events = read_json_lines(run_dir / EVENTS_FILE)
    last_change = max((event["step"] for event in events if event.get("event") == "new_eval"), default=-1)
    records = read_json_lines(run_dir / METRICS_FILE)
    return [record for record in records if _is_evaluation(record) and record["step"] > last_change]


def _is_evaluation(record: Record) -> bool:
    """Return whether a line of metrics.jsonl is an evaluation's. A training step's line has a "loss"."""
    return "loss" not in record
