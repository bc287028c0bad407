"""What a run writes about itself as it goes: config, status and metrics."""

from contextlib import suppress

from torchft.config import Config
from torchft.errors import CheckpointError, StorageError
from torchft.ranks import Ranks
from torchft.runs.directory import RunDirectory, State
from torchft.sinks.metrics import EvalMetrics, StepMetrics
from torchft.sinks.sinks import Sinks, open_sinks


class RunRecord:
    """Every rank calls it and rank 0 writes, so that a failed write stops them all."""

    def __init__(self, directory: RunDirectory, ranks: Ranks) -> None:
        self._directory = directory
        self._ranks = ranks
        self._sinks: Sinks | None = None
        self._found, self._has_export = ranks.first((directory.status(), directory.export.exists()))
        self._step = self._total_steps = 0
        self._checkpoint: int | None = None

    def check_never_saved(self) -> None:
        """Refuse to start from zero over a run whose checkpoints have gone."""
        if (step := self._found.get("checkpoint")) is not None:
            raise CheckpointError(
                f"{self._directory.path} holds a run that was saved at step {step}, but its checkpoints are "
                "gone. Restore them, or choose another run.dir, or delete that folder to start again."
            )

    def finished_at(self, step: int, exported: bool) -> bool:
        """Whether the run had finished at this step when it was opened, with its export if one is wanted."""
        ended = (self._found.get("state"), self._found.get("step")) == ("finished", step)
        return ended and (self._has_export or not exported)

    def open(self, config: Config, step: int, total_steps: int, resumed: bool) -> None:
        self._step, self._total_steps, self._checkpoint = step, total_steps, step if resumed else None
        if self._ranks.rank == 0:
            self._write_status("running")
            self._directory.write_config(config)
            self._sinks = open_sinks(config.log, self._directory.path, config.to_dict(), step)
            if resumed:
                self._sinks.event("resume", step)

    def step(self, metrics: StepMetrics) -> None:
        self._step = metrics.step
        with self._ranks.together():
            if self._sinks:
                self._sinks.step(metrics)
                self._write_status("running")

    def evaluation(self, metrics: EvalMetrics) -> None:
        with self._ranks.together():
            if self._sinks:
                self._sinks.evaluation(metrics)

    def before_save(self) -> None:
        """Put the metrics on disk, so that no checkpoint is ahead of them."""
        with self._ranks.together():
            if self._sinks:
                self._sinks.event("checkpoint", self._step)
                self._sinks.sync()

    def committed(self, step: int) -> None:
        self._checkpoint = step

    def end(self, state: State) -> None:
        with self._ranks.together():
            if self._sinks:
                self._write_status(state)

    def fail(self) -> None:
        """Not a collective, since other ranks may be gone. The first error matters more than this write's."""
        with suppress(StorageError):
            if self._sinks:
                self._write_status("failed")

    def close(self) -> None:
        if self._sinks:
            self._sinks.close()

    def _write_status(self, state: State) -> None:
        self._directory.write_status(state, self._step, self._total_steps, self._checkpoint)
