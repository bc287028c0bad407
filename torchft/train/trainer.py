"""The training loop."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

from torchft.checkpoint.store import Checkpoint
from torchft.config import Config
from torchft.data.loader import Work
from torchft.errors import TrainingError, UserError
from torchft.runs.directory import State
from torchft.runs.export import export
from torchft.sinks.metrics import StepMetrics
from torchft.train import hardware, modes
from torchft.train.callbacks import callback_states, check_callbacks
from torchft.train.learner import Outcome
from torchft.train.objectives import Objective
from torchft.train.optimizers import OptimizerFactory
from torchft.train.preparation import Records
from torchft.train.schedule import rate_factor
from torchft.train.setup import open_run
from torchft.train.stopping import StopWatch

logger = logging.getLogger(__name__)


class Trainer:
    """Trains the run that `config` describes, or resumes it. Under torchrun, every rank makes one.

    `train_data` and `eval_data` are records in place of the configured files. `objective` and
    `optimizer` replace the configured ones. With `handle_signals`, SIGTERM, SIGUSR1 and Ctrl-C
    save and stop the run.
    """

    def __init__(
        self,
        config: Config,
        *,
        train_data: Records | None = None,
        eval_data: Records | None = None,
        objective: Objective | None = None,
        optimizer: OptimizerFactory | None = None,
        callbacks: Iterable[object] = (),
        handle_signals: bool = False,
    ) -> None:
        if not isinstance(config, Config):
            raise UserError("Trainer takes a Config: make one with Config.from_toml or Config.from_dict")
        self._callbacks = list(callbacks)
        check_callbacks(self._callbacks)
        self._handle_signals = handle_signals
        self._stop = StopWatch(config.run.max_minutes)
        self._begun = False
        with ExitStack() as opened:
            self._run = run = open_run(
                config,
                opened,
                train_data=train_data,
                eval_data=eval_data,
                objective=objective,
                optimizer=optimizer,
                extra_states=callback_states(self._callbacks),
                on_commit=self._on_commit,
            )
            self._opened = opened.pop_all()

        self.config, self.model = run.config, run.learner.model
        self.rank, self.device = run.world.rank, run.world.device
        self.total_steps = run.progress.total_steps(run.config.train, len(run.dataset))
        self.state: State = "running"
        if self.step == self.total_steps and run.record.finished_at(self.step, run.config.export.final):
            self.state = "finished"
            logger.info("this run has already finished. To extend it, raise train.steps or train.epochs.")
        elif run.resumed:
            logger.info("resuming from the checkpoint of step %d", self.step)

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._run.progress.step

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has had a request or a signal to stop."""
        return self._stop.requested

    def fit(self) -> None:
        """Train until the run is finished or stopped."""
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[StepMetrics]:
        """Train, yielding after each step. Leave the loop on all ranks or on none."""
        run = self._run
        if self.state == "finished":
            return
        if self.state != "running":
            raise UserError(f"this Trainer has {self.state}. To resume the run, close it and make a new one")
        with self._recording_failure():
            self._begin()
            remaining = range(self.step + 1, self.total_steps + 1)
            batch_size = self.config.train.global_batch_size
            for work in run.loader.steps(run.dataset, run.progress.position, batch_size, remaining):
                if self._agreed(self._stop.should_stop(run.saver.seconds_to_save)):
                    break
                metrics = self._train_step(work)
                if self._evaluation_is_due():
                    self._evaluate()
                run.checkpoints.poll()
                if self._agreed(run.saver.is_due(run.progress)):
                    self._save()
                yield metrics
            self._end()

    def request_stop(self) -> None:
        """Save and stop before the next step. One rank's request stops all."""
        self._stop.request()

    def close(self) -> None:
        """Save a run that was left unfinished, then release its folder and process groups."""
        with self._opened, self._recording_failure():
            if self._begun and self.state == "running":
                self._end()
            elif self.state == "running":
                self.state = "stopped"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self.close()
        else:
            # Other ranks may not have seen the error, and saving needs them all.
            self._fail()
            self._opened.__exit__(*error)

    def _begin(self) -> None:
        run = self._run
        if self._begun:
            return
        self._begun = True
        with run.world.preparing():
            run.record.open(self.config, self.step, self.total_steps, resumed=run.resumed)
        if self._handle_signals:
            self._opened.enter_context(self._stop.catching_signals())
        self._notify("on_start")
        if self._measure_references() and self.step == 0 and run.evaluator.has_work:
            self._evaluate()

    def _measure_references(self) -> bool:
        """False if a stop was requested meanwhile. The run then ends unsaved, before its first step."""
        run = self._run
        for objective in run.unmeasured:
            with run.learner.inference():
                if not objective.measure_reference(
                    self.model, run.loader, lambda: self._agreed(self.stop_requested)
                ):
                    return False
        run.unmeasured.clear()
        return True

    def _train_step(self, work: Work) -> StepMetrics:
        run = self._run
        step, epoch, examples = self.step + 1, run.progress.position.epoch, len(work.supervised_tokens)
        trace = run.directory.path / "profile" / f"step-{step:06d}-rank-{self.rank}.json"
        started = time.perf_counter()
        with modes.trace_to(trace) if step in self.config.profile.steps else nullcontext():
            factor = rate_factor(self.config.schedule, step, self.total_steps)
            outcome = run.learner.step(work, run.objective, factor)
        seconds = time.perf_counter() - started

        run.progress.advance(outcome, examples, len(run.dataset))
        peak = hardware.peak_flops(self.device, run.policy.compute)
        metrics = StepMetrics(
            step=step,
            epoch=epoch,
            loss=outcome.loss,
            grad_norm=outcome.grad_norm,
            lr=outcome.lr,
            examples=examples,
            tokens=work.tokens,
            supervised_tokens=int(work.supervised_tokens.sum()),
            computed_tokens=outcome.computed_tokens,
            tokens_per_s=work.tokens / seconds,
            peak_memory_bytes=outcome.peak_memory_bytes,
            skipped=outcome.skipped,
            mfu=outcome.flops / (seconds * peak * run.world.size) if peak else None,
            loss_scale=outcome.loss_scale,
            extra=outcome.extra,
        )
        run.record.step(metrics)
        self._notify("on_step", metrics)
        if outcome.skipped:
            self._report_skip(outcome)
        return metrics

    def _report_skip(self, outcome: Outcome) -> None:
        run = self._run
        cause = "its loss or gradient is not finite" if outcome.diverged else "the loss scale was too high"
        logger.warning(
            "step %d skipped: %s (%d skipped so far)", self.step, cause, run.progress.skipped_steps
        )
        if run.progress.diverged_in_a_row >= self.config.train.max_skipped_steps:
            raise TrainingError(
                f"the loss or gradient was not finite in {run.progress.diverged_in_a_row} steps in a row, "
                f"up to step {self.step}. None of them changed the weights. "
                "Lower optimizer.lr, or use a wider precision.policy."
            )

    def _evaluation_is_due(self) -> bool:
        every = self.config.eval.every_steps
        scheduled = self.step % every == 0 if every else self._run.progress.position.consumed == 0
        return self._run.evaluator.has_work and (scheduled or self.step == self.total_steps)

    def _evaluate(self) -> None:
        run = self._run
        with run.learner.inference():
            metrics = run.evaluator.run(self.model, self.step)
        run.progress.evaluated(metrics.eval_loss)
        run.record.evaluation(metrics)
        self._notify("on_eval", metrics)

    def _save(self) -> None:
        run = self._run
        if run.saver.saved_step != self.step:
            run.record.before_save()
            run.saver.save(run.progress)

    def _on_commit(self, checkpoint: Checkpoint) -> None:
        self._run.record.committed(checkpoint.step)
        self._notify("on_checkpoint", checkpoint.path)

    def _end(self) -> None:
        run = self._run
        finished = self.step == self.total_steps and not run.unmeasured
        if finished or self.step > 0:
            self._save()
        run.checkpoints.wait()
        if finished and self.config.export.final:
            with run.world.preparing():
                if self.rank == 0:
                    export(run.directory.path, run.directory.export, replace=True)
        state: State = "finished" if finished else "stopped"
        run.record.end(state)
        self.state = state
        self._notify("on_end")
        logger.info("%s at step %d of %d", state, self.step, self.total_steps)

    def _agreed(self, flag: bool) -> bool:
        return self._run.world.ranks.any(flag)[0]

    def _notify(self, hook: str, *details: object) -> None:
        for callback in self._callbacks:
            if method := getattr(callback, hook, None):
                method(self, *details)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            with modes.advising_on_memory(self._run.plan):
                yield
        except (Exception, KeyboardInterrupt):
            self._fail()
            raise

    def _fail(self) -> None:
        if self.state == "running":
            self.state = "failed"
            self._run.record.fail()
