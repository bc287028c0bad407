"""The training loop."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch.distributed.checkpoint.stateful import Stateful

from torchft.checkpoint import Checkpoint, CheckpointManager
from torchft.config import Config
from torchft.data.loader import Loader, Work
from torchft.errors import TrainingError
from torchft.parallel.world import World
from torchft.runs.directory import RunDirectory, State
from torchft.runs.export import export
from torchft.sinks.metrics import StepMetrics
from torchft.sinks.sinks import check_sinks
from torchft.train import assembly, hardware, resume
from torchft.train.callbacks import callback_states
from torchft.train.dpo import PreferenceObjective
from torchft.train.evaluation import Evaluator
from torchft.train.learner import Outcome
from torchft.train.objectives import Objective, SupervisedObjective
from torchft.train.optimizers import OptimizerFactory
from torchft.train.preparation import Records, prepare_run
from torchft.train.progress import Progress
from torchft.train.record import RunRecord
from torchft.train.saving import Saver, learner_states
from torchft.train.schedule import rate_factor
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
        check_sinks(config.log)
        self.state: State = "running"
        self._callbacks = list(callbacks)
        self._handle_signals = handle_signals
        self._stop = StopWatch(config.run.max_minutes)
        self._progress = Progress()
        self._begun = False
        self._states: dict[str, Stateful] = {"progress": self._progress, **callback_states(self._callbacks)}

        with ExitStack() as self._opened:
            self._world = World(config.parallel)
            self._opened.callback(self._world.close)
            self.rank, self.device = self._world.rank, self._world.device
            self._resumed = self._open_directory(config)
            saved = self._resumed.metadata if self._resumed else None

            self._prepared = prepare_run(config, self._world, saved, train_data, eval_data)
            self.config = config = self._prepared.config
            self._dataset = self._prepared.datasets.train
            if config.train.deterministic and self.device.type == "cuda":
                self._opened.enter_context(hardware.deterministic_kernels())
            with self._explaining_failure():
                self._learner = assembly.build_learner(self._prepared, self._world, optimizer)
                self.model = self._learner.model
                base = assembly.load_base(self.model, self._prepared, self._world, saved)
                assembly.report(self._learner, self._prepared, self._world, base["dtype"])
                self._set_objective(objective)
                self._restore(base)
            self._opened = self._opened.pop_all()

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._progress.step

    def fit(self) -> None:
        """Train until the run is finished or stopped."""
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[StepMetrics]:
        """Train, yielding after each step. Leave the loop on all ranks or on none."""
        if self.state != "running":
            return
        with self._explaining_failure():
            self._begin()
            remaining = range(self.step + 1, self.total_steps + 1)
            batch_size = self.config.train.global_batch_size
            for work in self._loader.steps(self._dataset, self._progress.position, batch_size, remaining):
                if self._agreed(self._stop.should_stop(self._saver.seconds_to_save)):
                    break
                metrics = self._train_step(work)
                if self._evaluation_is_due():
                    self._evaluate()
                self._checkpoints.poll()
                if self._agreed(self._saver.is_due(self.step)):
                    self._save()
                yield metrics
            self._end()

    def request_stop(self) -> None:
        """Save and stop before the next step. One rank's request stops all."""
        self._stop.request()

    def close(self) -> None:
        """Save a run that was left unfinished, then release its folder and process groups."""
        with self._opened, self._explaining_failure():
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

    # Setting up

    def _open_directory(self, config: Config) -> Checkpoint | None:
        """Take the run's folder, and return the checkpoint to resume from."""
        self._directory = RunDirectory(config.run.dir)
        with self._world.ranks.together():
            if self.rank == 0:
                self._opened.enter_context(self._directory.claim())
        self._world.check_shared(self._directory.path)
        self._record = RunRecord(self._directory, self._world.ranks)
        self._opened.callback(self._record.close)
        manager = CheckpointManager(
            self._directory.checkpoints,
            self._states,
            keep=config.checkpoint.keep,
            background=config.checkpoint.background,
            timeout=self._world.timeout,
            on_commit=self._on_commit,
        )
        self._checkpoints = self._opened.enter_context(manager)
        latest = manager.latest()
        if latest is None:
            self._record.check_never_saved()
        return latest

    def _set_objective(self, custom: Objective | None) -> None:
        train, datasets = self.config.train, self._prepared.datasets
        budget, seed = self._prepared.plan.micro_batch_tokens, self.config.run.seed
        self._loader = Loader(self.rank, self._world.size, budget, train.share_prefixes, seed, self.device)
        self._objective = for_eval = custom or SupervisedObjective()
        self._references: dict[str, PreferenceObjective] = {}
        if custom is None and train.objective == "dpo":
            self._objective = self._references["reference"] = PreferenceObjective(
                datasets.train, train.dpo_beta
            )
            if datasets.eval:
                for_eval = self._references["eval_reference"] = PreferenceObjective(
                    datasets.eval, train.dpo_beta
                )
        self._states |= self._references
        if isinstance(custom, Stateful):
            self._states["objective"] = custom
        self._evaluator = Evaluator(
            self.config.eval, self._prepared.inputs, datasets.eval, for_eval, self._loader
        )

    def _restore(self, base: dict[str, Any]) -> None:
        config = self.config
        self._states |= learner_states(self._learner, adapter=config.adapter is not None)
        classes = {
            "objective": type(self._objective).__name__,
            "optimizer": type(self._learner.optimizer).__name__,
        }
        metadata = self._prepared.facts | {"base": base, "classes": classes}
        share = self._learner.trainable_parameters // self._world.size
        self._saver = Saver(self._checkpoints, list(self._states), config.checkpoint, metadata, share)
        if self._resumed:
            resume.check_classes(self._resumed.metadata["classes"], classes, config)
            self._saver.resume(self._resumed)
        elif config.checkpoint.init_from:
            self._saver.start_from(config.checkpoint.init_from, self._world.ranks)
        self.total_steps = self._progress.total_steps(config.train, len(self._dataset))
        if not self._resumed:
            return
        resume.check_length(self._resumed.metadata["config"], config, self._progress, len(self._dataset))
        exported = self._directory.export.exists() or not config.export.final
        if self.step == self.total_steps and self._record.finished_at(self.step) and exported:
            self.state = "finished"
            logger.info("this run has already finished. To extend it, raise train.steps or train.epochs.")
        else:
            logger.info("resuming from %s", self._resumed.path)

    # The loop's parts

    def _begin(self) -> None:
        if self._begun:
            return
        self._begun = True
        with self._world.preparing():
            self._record.open(self.config, self.step, self.total_steps, resumed=self._resumed is not None)
        if self._handle_signals:
            self._opened.enter_context(self._stop.catching_signals())
        self._notify("on_start")
        if self._references and not self._resumed:
            logger.info("measuring the reference log-probabilities")
            with self._learner.inference():
                for objective in self._references.values():
                    objective.measure_reference(self.model, self._loader)
        if self.step == 0 and self._evaluator.has_work:
            self._evaluate()

    def _train_step(self, work: Work) -> StepMetrics:
        step, epoch, examples = self.step + 1, self._progress.position.epoch, len(work.supervised_tokens)
        trace = self._directory.path / "profile" / f"step-{step:06d}-rank-{self.rank}.json"
        started = time.perf_counter()
        with hardware.trace_to(trace) if step in self.config.profile.steps else nullcontext():
            factor = rate_factor(self.config.schedule, step, self.total_steps)
            outcome = self._learner.step(work, self._objective, factor)
        seconds = time.perf_counter() - started

        self._progress.advance(outcome, examples, len(self._dataset))
        peak = hardware.peak_flops(self.device, self._prepared.policy.compute)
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
            mfu=outcome.flops / (seconds * peak * self._world.size) if peak else None,
            loss_scale=outcome.loss_scale,
            extra=outcome.extra,
        )
        self._record.step(metrics)
        self._notify("on_step", metrics)
        if outcome.skipped:
            self._report_skip(outcome)
        return metrics

    def _report_skip(self, outcome: Outcome) -> None:
        cause = "its loss or gradient is not finite" if outcome.diverged else "the loss scale was too high"
        logger.warning(
            "step %d skipped: %s (%d skipped so far)", self.step, cause, self._progress.skipped_steps
        )
        if self._progress.diverged_in_a_row >= self.config.train.max_skipped_steps:
            raise TrainingError(
                f"the loss or gradient was not finite in {self._progress.diverged_in_a_row} steps in a row, "
                f"up to step {self.step}. None of them changed the weights. "
                "Lower optimizer.lr, or use a wider precision.policy."
            )

    def _evaluation_is_due(self) -> bool:
        every = self.config.eval.every_steps
        scheduled = self.step % every == 0 if every else self._progress.position.consumed == 0
        return self._evaluator.has_work and (scheduled or self.step == self.total_steps)

    def _evaluate(self) -> None:
        with self._learner.inference():
            metrics = self._evaluator.run(self.model, self.step)
        self._progress.eval_step, self._progress.eval_loss = self.step, metrics.eval_loss
        self._record.evaluation(metrics)
        self._notify("on_eval", metrics)

    def _save(self) -> None:
        if self._saver.saved_step != self.step:
            self._record.before_save()
            self._saver.save(self._progress)

    def _on_commit(self, checkpoint: Checkpoint) -> None:
        self._record.committed(checkpoint.step)
        self._notify("on_checkpoint", checkpoint.path)

    def _end(self) -> None:
        finished = self.step == self.total_steps
        if finished or self.step > 0:
            self._save()
        self._checkpoints.wait()
        if finished and self.config.export.final:
            with self._world.preparing():
                if self.rank == 0:
                    export(self._directory.path, self._directory.export, replace=True)
        state: State = "finished" if finished else "stopped"
        self._record.end(state)
        self.state = state
        self._notify("on_end")
        logger.info("%s at step %d of %d", state, self.step, self.total_steps)

    def _agreed(self, flag: bool) -> bool:
        return self._world.ranks.any(flag)[0]

    def _notify(self, hook: str, *details: object) -> None:
        for callback in self._callbacks:
            if method := getattr(callback, hook, None):
                method(self, *details)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._fail()
            if isinstance(error, torch.OutOfMemoryError):
                raise TrainingError(
                    f"rank {self.rank} ran out of memory. {self._prepared.plan.advice}"
                ) from error
            raise

    def _fail(self) -> None:
        if self.state == "running":
            self.state = "failed"
            self._record.fail()
