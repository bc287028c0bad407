"""This module makes every decision to save a run."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchft.checkpoint.store import Checkpoint
from torchft.distributed.ranks import Ranks
from torchft.engine.engine import Engine
from torchft.errors import StorageError
from torchft.run_metadata import RunMetadata
from torchft.train.clock import StepClock
from torchft.train.hooks import Hooks
from torchft.train.reporting import Reporter
from torchft.train.run_state import RunState
from torchft.train.run_store import RunStore

logger = logging.getLogger(__name__)

# run.max_minutes leaves time for the last save: a weight and two moments in fp32, to a slow network disk.
_BYTES_PER_PARAMETER = 12
_BYTES_PER_SECOND = 100e6


class Checkpointer:
    """Decides when a run is saved. The loop only tells it what has happened, on all ranks together.

    - After a step, a save is due by checkpoint.every_steps, every_minutes or on_best.
    - A save that is due comes before the step's evaluation, and so does one before any evaluation that takes
      longer than a save. That checkpoint gets the evaluation's result afterwards.
    - A best step that gets no whole checkpoint keeps its weights.
    - The run is saved when it ends, and after an error if its last step is still whole.
    """

    def __init__(
        self,
        store: RunStore,
        state: RunState,
        metadata: RunMetadata,
        engine: Engine,
        reporter: Reporter,
        hooks: Hooks,
        clock: StepClock,
    ) -> None:
        """Set up the decisions to save, and give `store` the parts of the run that checkpoints hold.

        `seconds_to_save` is a cautious guess at one save's time: two seconds, and a rank's share of the bytes
        on a slow disk.
        """
        self._store = store
        self._state = state
        self._progress = state.progress
        self._metadata = metadata
        self._settings = metadata.config.checkpoint
        self._engine = engine
        self._ranks: Ranks = engine.ranks
        self._reporter = reporter
        self._hooks = hooks
        self._clock = clock
        store.track(state.parts, self._settings.keep, self._on_commit)

        config = metadata.config
        exports_best = config.eval.patience is not None and config.export.final
        on_best = self._settings.on_best
        self._keeps_best_weights = on_best is None or (exports_best and not on_best)
        self._bytes = _BYTES_PER_PARAMETER * sum(x.numel() for x in engine.parameters.of_model.values())
        self.seconds_to_save = 2 + self._bytes / self._ranks.size / _BYTES_PER_SECOND

        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._awaits_evaluation = False  # the newest checkpoint lacks the result of its step's evaluation
        self._unannounced: Path | None = None  # such a checkpoint, which on_checkpoint has not been told of
        # The engine's count of updates when all the run's state was last that of one whole step.
        self._whole_at: int | None = None

    @property
    def seconds_to_upload(self) -> float:
        """This rank's estimate of the wait for the mirror, if the run were to stop now."""
        return self._store.seconds_to_upload(self._bytes)

    @property
    def seconds_to_stop(self) -> float:
        """What a time limit must leave for the last save and its upload."""
        return self.seconds_to_save + self.seconds_to_upload

    def resumed(self) -> None:
        """Note that the run's state has just come from a checkpoint."""
        self._saved_step = self._progress.step
        self._awaits_evaluation = self._progress.eval_pending

    def before_first_step(self) -> None:
        """Complete the checkpoint that the run resumed from, if it waited for the evaluation just taken."""
        if self._awaits_evaluation:
            self._save()

    def before_step(self) -> None:
        """Note that a step begins. Until its update, an error usually leaves the step before it whole."""
        if self._state.forward_changes_state:
            self._whole_at = None

    @contextmanager
    def recording_step(self) -> Iterator[None]:
        """Surround the bookkeeping after an update. Only after it is the run's state that of the new step."""
        self._whole_at = None
        yield
        self._whole_at = self._engine.updates_begun

    def before_evaluation(self, seconds: float, *, is_last_step: bool) -> None:
        """Save, if that is due or the evaluation will take longer. `seconds` is an estimate of its time."""
        if self._any_rank(is_last_step or self._is_due(seconds)):
            self._save(before_evaluation=True)

    def after_step(self) -> None:
        """Save the step if that is due, or else keep its weights if it is the best so far."""
        self._store.manager.poll()
        if self._any_rank(self._awaits_evaluation or self._is_due()):
            self._save()
        elif self._keeps_best_weights and self._progress.is_best:
            with self._clock.paused():
                parts = self._state.weight_parts
                self._store.manager.save(self._progress.step, parts=parts, resumable=False, **self._record())

    def discard_step(self) -> None:
        """Note that the run's present state is not worth saving, whatever happens next."""
        self._whole_at = None

    def at_end(self, *, finished: bool) -> None:
        """Save a run that has finished or stopped, and wait until its checkpoints are on disk."""
        self._whole_at = None  # a save that fails or is interrupted here is not tried again
        if finished or self._progress.step > 0:
            self._save()
        self._store.manager.wait()
        if self._unannounced:
            self._hooks.call("on_checkpoint", self._unannounced)

    def after_error(self, error: BaseException) -> None:
        """Save the last step before `error` ends the run, if nothing of it is half changed or not finite.

        A step is whole if no update has begun since its bookkeeping ended, which `_whole_at` records.
        """
        # A save needs every rank, and the others may be gone unless they have all met this error together.
        if isinstance(error, StorageError) or (
            self._ranks.size > 1 and error is not self._ranks.shared_error
        ):
            return
        is_sound = (
            self._whole_at == self._engine.updates_begun
            and not self._hooks.state_has_missed_a_call
            and not self._progress.diverged_in_a_row
            and self._engine.weights_are_finite()
        )
        if self._any_rank(not is_sound):
            return
        self._save()
        self._store.manager.wait()
        logger.info("step %d is saved, and the same command resumes from it", self._progress.step)
        if not isinstance(error, KeyboardInterrupt):
            self._store.flush_mirror(exported=False)  # now, since a launcher soon ends ranks that have failed

    def _is_due(self, eval_seconds: float = 0) -> bool:
        """Whether this rank finds a save due. `eval_seconds` is the time of an evaluation that comes next."""
        progress = self._progress
        settings = self._settings
        # The weights may be what makes the steps fail, and saving them would prune the good checkpoints.
        if progress.diverged_in_a_row:
            return False
        if eval_seconds > self.seconds_to_save or (settings.on_best and progress.is_best):
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        by_clock = 0 < settings.every_minutes <= minutes
        return by_clock or (settings.every_steps is not None and progress.step % settings.every_steps == 0)

    def _save(self, *, before_evaluation: bool = False) -> None:
        """Save the present step, or add its evaluation to its checkpoint, unless that is complete already."""
        step = self._progress.step
        is_new = step != self._saved_step
        if not is_new and (not self._awaits_evaluation or self._progress.eval_pending):
            return
        manager = self._store.manager
        with self._clock.paused():
            self._reporter.before_save(is_event=is_new)
            manager.wait()
            self._awaits_evaluation = before_evaluation
            if is_new or self._state.evaluation_changes_state:
                parts = [x for x in self._state.parts if x != "optimizer" or self._settings.save_optimizer]
                manager.save(step, parts=parts, **self._record())
            else:
                manager.amend(step, parts=["progress"], **self._record())
            if before_evaluation:
                manager.wait()
        self._saved_step = step
        self._saved_at = time.monotonic()

    def _record(self) -> dict[str, Any]:
        """Return the metadata and the score that a checkpoint of the present step gets."""
        losses = {"loss": self._progress.loss, "eval_loss": self._progress.fresh_eval_loss}
        return {"metadata": self._metadata.to_dict() | losses, "score": self._progress.fresh_score}

    def _on_commit(self, checkpoint: Checkpoint) -> None:
        """Announce a checkpoint that is complete on disk, unless it still waits for its evaluation."""
        self._reporter.checkpoint_step = checkpoint.step
        self._unannounced = checkpoint.path if self._awaits_evaluation else None
        if not self._awaits_evaluation:
            self._hooks.call("on_checkpoint", checkpoint.path)

    def _any_rank(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank. Clocks differ, so the ranks vote on each save."""
        return self._ranks.any(flag)[0]
