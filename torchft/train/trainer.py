"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch.distributed.checkpoint.stateful import Stateful

from torchft.checkpoint.store import Checkpoint
from torchft.config import Config
from torchft.distributed.device import peak_flops
from torchft.errors import StorageError, TrainingError, UserError
from torchft.generation.prompts import Prompts, prepare_prompts
from torchft.generation.sampling import Sampling
from torchft.generation.scorers import RewardFunctions
from torchft.generation.user_code import Interrupted
from torchft.metrics.logger import StepMetrics
from torchft.metrics.replies import Reply
from torchft.model.custom import ModelFactory
from torchft.model.transformer import Llama
from torchft.objectives.objective import Objective
from torchft.optim.registry import OptimizerFactory
from torchft.optim.schedule import lr_factor
from torchft.pretrained.destination import check_destination
from torchft.pretrained.export import export_folder
from torchft.pretrained.saved_model import open_saved
from torchft.pretrained.transforms import WatchedWeights
from torchft.run_dir import State
from torchft.tokenizer.chat_masks import Chat
from torchft.train.build import Records, Run
from torchft.train.callbacks import EarlyStopping, check_callbacks
from torchft.train.custom_run import CustomRun
from torchft.train.evaluation import CheckStop, evaluate, generating, prepare_pass
from torchft.train.method import Step
from torchft.train.stopping import StopCondition

logger = logging.getLogger(__name__)

_IF_DIVERGED = "Lower optimizer.lr, or use a wider precision.policy."
_STEPS_TO_FIND_A_SIGNAL = 10  # a shorter run without one may be a trial, or unlucky


class Trainer:
    """Trains the run that `config` describes, or resumes it. Under torchrun, every rank makes one.

    `train_data` and `eval_data` are records in place of the configured files. `objective`, `optimizer`
    and `rewards` replace the configured ones, and `model` makes a module of your own to train. With
    `handle_signals`, SIGTERM, SIGUSR1 and Ctrl-C save and stop the run.
    """

    def __init__(
        self,
        config: Config,
        *,
        train_data: Records | None = None,
        eval_data: Records | None = None,
        model: ModelFactory | None = None,
        objective: Objective | None = None,
        optimizer: OptimizerFactory | None = None,
        rewards: RewardFunctions | None = None,
        callbacks: Iterable[object] = (),
        handle_signals: bool = False,
    ) -> None:
        if not isinstance(config, Config):
            raise UserError("Trainer takes a Config: make one with Config.from_toml or Config.from_dict")
        self._callbacks = list(callbacks)
        check_callbacks(self._callbacks)
        for callback in self._callbacks:
            if isinstance(callback, EarlyStopping):
                config = config.replace(callback.config_overrides)
        self._handle_signals = handle_signals
        self._stop = StopCondition(config.run.max_minutes)
        self._begun = self._closed = False
        self._unannounced: Path | None = None  # a checkpoint that waits for its step's evaluation
        # The engine's count of updates when all that a checkpoint holds was last of one whole step.
        self._whole_at: int | None = None
        self._timed_from = self._slowest_step = self._eval_seconds = 0.0
        with ExitStack() as stack:
            make_run = Run if model is None else partial(CustomRun, model)
            self._run = run = make_run(
                config,
                stack,
                train_data=train_data,
                eval_data=eval_data,
                objective=objective,
                optimizer=optimizer,
                rewards=rewards,
                callbacks=self._callbacks,
                on_commit=self._on_commit,
            )
            stack.callback(setattr, self, "_closed", True)

            self.config, self.tokenizer = run.config, run.tokenizer
            self.model = cast(Llama, run.engine.model)  # or a CustomModel, whose `module` is the factory's
            self.rank, self.device = run.world.rank, run.world.device
            self.total_steps = run.progress.total_steps(run.config.train, len(run.datasets.train))
            self.state: State = "running"
            self._take_up_saved_run()
            self._stack = stack.pop_all()

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._run.progress.step

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a turn in the run's chat template, and EOS."""
        return Chat(self.tokenizer, self.config.data.template_date).stop_ids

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
            self._timed_from = time.perf_counter()
            with self._stoppable("the step", self._must_cut_step) as check_stop:
                for take_step in run.method.steps(range(self.step + 1, self.total_steps + 1), check_stop):
                    if self._is_out_of_patience or self._must_stop():
                        break
                    metrics = self._train_step(take_step)
                    if run.progress.eval_pending:
                        self._save_and_evaluate(metrics)
                    run.checkpointer.manager.poll()
                    self._save_if_due()
                    yield metrics
            self._end()

    def generate(
        self,
        prompts: Prompts,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: Sequence[str] = (),
        seed: int | Sequence[int] = 0,
        system: str | None = None,
    ) -> list[Reply]:
        """As `torchft.generate`, with the weights as they are. All ranks call it with the same arguments."""
        if isinstance(self._run, CustomRun):
            raise UserError("torchft cannot generate with a model of your own: save it, and use its library")
        sampling = Sampling(max_tokens, temperature, top_p, top_k, stop)
        ids, sampling = prepare_prompts(self._run.spec.text, prompts, system, sampling)
        if self._closed:
            raise UserError("this Trainer is closed. Use torchft.generate with its run directory")
        if not self._run.world.ranks.all_equal(repr((ids, sampling, seed))):
            raise UserError("trainer.generate needs the same arguments on every rank: it shares out the work")
        with self._untimed(), generating(self._run) as generator:
            return generator.replies(ids, sampling, seed)

    def log(self, **values: Any) -> None:
        """Add numbers to the current line of metrics.jsonl, and to the dashboards. Rank 0's count."""
        self._run.reporter.log(values)

    def request_stop(self) -> None:
        """Save and stop before the next step. One rank's request stops all."""
        self._stop.request()

    def close(self) -> None:
        """Save a run that was left unfinished, then release its folder and process groups."""
        with self._stack, self._recording_failure():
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
            try:
                self._fail(error[1])
            finally:
                self._stack.__exit__(*error)

    def _take_up_saved_run(self) -> None:
        """A run that has finished takes no step, and only has its mirror made whole."""
        run = self._run
        if run.saved is None:
            return
        if self._is_at_end and run.reporter.finished_at(self.step, self.config, run.saved.config):
            run.checkpointer.flush_mirror(exported=self.config.export.final)
            run.checkpointer.finish_mirroring()
            self.state = "finished"
            limit = "eval.patience" if self._is_out_of_patience else "train.steps or train.epochs"
            logger.info("this run has already finished. To extend it, raise %s.", limit)
        else:
            logger.info("resuming from the checkpoint of step %d", self.step)

    def _begin(self) -> None:
        run = self._run
        if self._begun:
            return
        self._begun = True
        with run.world.ranks.slow_phase():
            run.reporter.open(
                self.config, run.progress, self.total_steps, run.saved is not None, run.new_eval
            )
            if self.rank == 0 and run.datasets.is_private:
                run.directory.keep_data_private(self.config)
        run.checkpointer.begin()
        if self._handle_signals:
            self._stack.enter_context(self._stop.catching_signals())
        self._notify("on_start")
        if run.unprepared and self._any_rank(self.stop_requested):
            return
        with self._stoppable("the pass over the starting model") as check_stop:
            while run.unprepared:
                with run.engine.inference():
                    prepare_pass(
                        run.engine.model,
                        run.engine.objective,
                        run.unprepared[0],
                        run.loader,
                        run.world.ranks,
                        check_stop,
                    )
                del run.unprepared[0]
        run.progress.eval_pending = self._evaluates and (self.step == 0 or run.progress.eval_pending)
        if run.progress.eval_pending and not run.unprepared:
            self._evaluate()
        if run.checkpointer.awaits_evaluation:
            self._save()

    def _must_stop(self) -> bool:
        return self._any_rank(self.stop_requested or self._lacks_time(1.5 * self._slowest_step))

    def _must_cut_step(self) -> bool:
        """For a step that is sampling or scoring. A program's request waits for the step's end."""
        return self._stop.signalled or self._lacks_time(0)

    def _lacks_time(self, seconds: float) -> bool:
        """For so much work and then a stop. The clock allows one step, so that every start gets somewhere."""
        needed = seconds + self._run.checkpointer.seconds_to_stop
        return self._slowest_step > 0 and self._stop.out_of_time(needed)

    @contextmanager
    def _stoppable(self, phase: str, cut_if: Callable[[], bool] | None = None) -> Iterator[CheckStop]:
        """For a long phase, which calls what this yields as it goes, on all ranks together."""
        must_cut = cut_if or self._stop.for_phase(self._run.checkpointer.seconds_to_stop)

        def check_stop() -> None:
            if self._any_rank(must_cut()):
                raise Interrupted

        try:
            yield check_stop
        except Interrupted:
            self._stop.request()
            logger.info("%s is cut short, and a resume takes it again", phase)

    def _train_step(self, take_step: Callable[[float], Step]) -> StepMetrics:
        run = self._run
        step, epoch = self.step + 1, run.progress.position.epoch
        run.reporter.line = None
        if run.checkpointer.forward_changes_state:
            self._whole_at = None
        with self._profile(step) if step in self.config.profile.steps else nullcontext():
            factor = lr_factor(self.config.schedule, step, self.total_steps)
            result, examples, tokens, supervised_tokens, has_signal = take_step(factor)
        self._whole_at = None
        now = time.perf_counter()
        seconds, self._timed_from = now - self._timed_from, now

        self._slowest_step = max(self._slowest_step, seconds)
        run.progress.advance(result, examples, len(run.datasets.train))
        run.progress.steps_without_signal += not (has_signal or result.skipped)
        run.progress.eval_pending = self._evaluation_is_due()
        peak = peak_flops(self.device, run.policy.compute)
        metrics = StepMetrics(
            step=step,
            epoch=epoch,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=result.lr,
            examples=examples,
            tokens=tokens,
            supervised_tokens=supervised_tokens,
            computed_tokens=result.computed_tokens,
            tokens_per_s=tokens / seconds,
            peak_memory_bytes=result.peak_memory_bytes,
            skipped=result.skipped,
            mfu=result.flops / (seconds * peak * run.world.size) if peak and result.flops else None,
            loss_scale=result.loss_scale,
            extra=result.extra,
            expert_load=result.expert_load,
        )
        run.reporter.write(metrics)
        self._whole_at = run.engine.updates_begun
        self._notify("on_step", metrics)
        if result.skipped:
            self._report_skip()
        if step == self.total_steps:
            self._check_result()
        return metrics

    def _report_skip(self) -> None:
        run = self._run
        logger.warning(
            "step %d skipped: its loss or gradient is not finite (%d skipped so far)",
            self.step,
            run.progress.skipped_steps,
        )
        if run.progress.diverged_in_a_row >= self.config.train.max_skipped_steps:
            raise TrainingError(
                f"the loss or gradient was not finite in {run.progress.diverged_in_a_row} steps in a row, "
                f"up to step {self.step}. None of them changed the weights. {_IF_DIVERGED}"
            )

    def _check_result(self) -> None:
        """A run that reaches its last step with nothing usable has failed."""
        progress, advice = self._run.progress, _IF_DIVERGED
        if 0 < progress.step == progress.skipped_steps:
            fault = "every step was skipped"
        elif (
            _STEPS_TO_FIND_A_SIGNAL <= progress.step == progress.skipped_steps + progress.steps_without_signal
        ):
            fault = f"none of its {progress.step} steps had anything to learn from"
            advice = (
                "Each group's rewards were equal, or its replies were masked. Read rollouts.jsonl, and give "
                "partial credit, raise grpo.max_tokens or choose other prompts."
            )
        elif progress.diverged_in_a_row:
            fault = "the loss or gradient of its last step is not finite"
        elif not math.isfinite(progress.fresh_eval_loss or 0):
            fault = "its last evaluation loss is not finite"
        elif self._any_rank(not self._run.engine.weights_are_finite()):
            fault = "its weights are not finite"
        else:
            return
        self._whole_at = None  # it is not worth saving
        raise TrainingError(f"the run has failed, and is not exported: {fault}. {advice}")

    @property
    def _is_out_of_patience(self) -> bool:
        return self._run.progress.evals_without_gain >= (self.config.eval.patience or math.inf)

    @property
    def ended_early(self) -> bool:
        """Whether eval.patience has ended the run before its last step. Its export is then the best step."""
        return self._is_out_of_patience and self.step < self.total_steps

    @property
    def _is_at_end(self) -> bool:
        return self.step == self.total_steps or self._is_out_of_patience

    @property
    def _evaluates(self) -> bool:
        return self._run.datasets.eval is not None or bool(self.config.eval.prompts)

    def _evaluation_is_due(self) -> bool:
        every = self.config.eval.every_steps
        scheduled = self.step % every == 0 if every else self._run.progress.position.consumed == 0
        return self._evaluates and (scheduled or self.step == self.total_steps)

    def _save_and_evaluate(self, metrics: StepMetrics) -> None:
        """A save that is due comes first. One is due before an evaluation that takes longer than a save."""
        run, held_out = self._run, self._run.datasets.eval
        # Until one has been timed: a forward pass is about a third of a step.
        estimate = len(held_out.ids) * held_out.mean_tokens / metrics.tokens_per_s / 3 if held_out else 0
        if self._any_rank(
            self.step == self.total_steps or run.checkpointer.is_due(self._eval_seconds or estimate)
        ):
            self._save(before_evaluation=True)
        self._evaluate()

    def _evaluate(self) -> None:
        run, began = self._run, time.perf_counter()
        step_line, run.reporter.line = run.reporter.line, None
        with self._untimed(), self._stoppable("the evaluation") as check_stop:
            metrics = evaluate(run, check_stop)
            self._eval_seconds = time.perf_counter() - began
            run.progress.evaluated(
                metrics.eval_loss, metrics.score(self.config.eval.best), self.config.eval.min_delta
            )
            run.reporter.write(metrics)
            self._notify("on_eval", metrics)
        run.reporter.line = step_line

    def _save_if_due(self) -> None:
        checkpointer = self._run.checkpointer
        if self._any_rank(checkpointer.awaits_evaluation or checkpointer.is_due()):
            self._save()
        else:
            with self._untimed():
                checkpointer.keep_if_best()

    def _save(self, *, before_evaluation: bool = False) -> None:
        run = self._run
        is_new = run.checkpointer.saved_step != self.step
        if is_new or (run.checkpointer.awaits_evaluation and not run.progress.eval_pending):
            with self._untimed():
                run.reporter.before_save(is_event=is_new)
                run.checkpointer.save(before_evaluation=before_evaluation)

    def _on_commit(self, checkpoint: Checkpoint) -> None:
        self._run.reporter.checkpoint_step = checkpoint.step
        self._unannounced = checkpoint.path if self._run.checkpointer.awaits_evaluation else None
        if not self._unannounced:
            self._notify("on_checkpoint", checkpoint.path)

    def _end(self) -> None:
        run = self._run
        self._whole_at = None  # a save that fails or is interrupted here is not tried again
        finished = self._is_at_end and not (run.unprepared or run.progress.eval_pending)
        if finished:
            self._check_result()
        if finished or self.step > 0:
            self._save()
        run.checkpointer.manager.wait()
        if self._unannounced:
            self._notify("on_checkpoint", self._unannounced)
        if finished and self.config.export.final:
            finished = self._export()
        elif finished and run.directory.export.exists() and run.directory.exported_step() != self.step:
            logger.warning("%s is of an earlier step. export.final = true renews it", run.directory.export)
        state: State = "finished" if finished else "stopped"
        # status.json says "running" until the mirror has everything, since scripts give up the machine on it.
        run.checkpointer.flush_mirror(exported=finished and self.config.export.final)
        run.reporter.end(state)
        run.checkpointer.finish_mirroring()
        self.state = state
        self._notify("on_end")
        logger.info("%s at step %d of %d", state, self.step, self.total_steps)
        if finished and self.ended_early:
            logger.info(
                f"eval_{self.config.eval.best} has not improved in {run.progress.evals_without_gain} "
                "evaluations, so the best step is the result. To take it from the run, give --best to "
                "export, eval or generate"
            )

    def _export(self) -> bool:
        """False if it was cut short."""
        run, must_cut = self._run, self._stop.for_phase(self._run.checkpointer.seconds_to_upload)

        def check_stop() -> None:
            if must_cut():
                raise Interrupted

        done = False
        with run.world.ranks.slow_phase(), suppress(Interrupted):
            if self.rank == 0:
                check_destination(folder := run.directory.export.resolve(), replace=True)
                saved = open_saved(run.directory.path, best=self.ended_early)
                assert saved.trained
                watched = replace(saved, trained=WatchedWeights(saved.trained, check_stop))
                export_folder(watched, folder, last_step=self.step)
                done = True
        return self._any_rank(done)

    def _any_rank(self, flag: bool) -> bool:
        return self._run.world.ranks.any(flag)[0]

    def _notify(self, hook: str, *details: object) -> None:
        callbacks = [each for each in self._callbacks if getattr(each, hook, None)]
        for index, callback in enumerate(callbacks):
            try:
                getattr(callback, hook)(self, *details)
            except BaseException:
                if any(isinstance(each, Stateful) for each in callbacks[index:]):
                    self._whole_at = None  # its state has missed this call
                raise

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        """A step's time is the wall clock's since the step before, less these blocks."""
        started = time.perf_counter()
        yield
        self._timed_from += time.perf_counter() - started

    @contextmanager
    def _profile(self, step: int) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            yield
        (folder := self._run.directory.path / "profile").mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"step-{step:06d}-rank-{self.rank}.json"))

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            with self._run.advising_on_oom():
                yield
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if self.state != "running":
            return
        insisted = isinstance(error, KeyboardInterrupt) and self._stop.signalled
        self.state = "stopped" if insisted else "failed"
        try:
            self._save_sound_weights(error)
        except Exception as second:  # the first error matters more
            logger.warning("an error came while saving step %d before the exit: %s", self.step, second)
        finally:
            if self._begun:
                self._run.reporter.end_alone(self.state)

    def _save_sound_weights(self, error: BaseException) -> None:
        """Save the last step before `error` ends the run, if nothing of it is half changed or not finite."""
        run = self._run
        # A save needs every rank, and the others may be gone unless they have all met this error together.
        if isinstance(error, StorageError) or (
            run.world.size > 1 and error is not run.world.ranks.shared_error
        ):
            return
        is_whole = self._whole_at == run.engine.updates_begun and not run.progress.diverged_in_a_row
        if self._any_rank(not (is_whole and run.engine.weights_are_finite())):
            return
        self._save()
        run.checkpointer.manager.wait()
        logger.info("step %d is saved, and the same command resumes from it", self.step)
        if not isinstance(
            error, KeyboardInterrupt
        ):  # now, since a launcher soon ends ranks that report an error
            run.checkpointer.flush_mirror(exported=False)
