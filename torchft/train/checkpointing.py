"""The run's checkpoint policy: what is saved, when, and what a start restores."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful

from torchft.checkpoint import store
from torchft.checkpoint.manager import CheckpointManager
from torchft.checkpoint.manifest import decode
from torchft.checkpoint.mirror import Mirror
from torchft.checkpoint.snapshot import take_snapshot
from torchft.checkpoint.states import AdaptiveState, ModelState
from torchft.checkpoint.store import Checkpoint
from torchft.checkpoint.upgrade import RunOptimizerState, upgrade
from torchft.checkpoint.writer import writing
from torchft.config import Config
from torchft.data.dataset import Dataset
from torchft.distributed.process_groups import World
from torchft.errors import CheckpointError, ConfigError
from torchft.run_dir import RunDirectory
from torchft.run_metadata import RunMetadata
from torchft.train.callbacks import callback_states
from torchft.train.engine import Engine
from torchft.train.progress import Progress
from torchft.urls import without_credentials

logger = logging.getLogger(__name__)

# run.max_minutes leaves time for the last save: a weight and two moments in fp32, to a slow network disk.
_BYTES_PER_PARAMETER = 12
_BYTES_PER_SECOND = 100e6


class Checkpointer:
    """It is made before the model, since the newest checkpoint says what to build. `track` completes it."""

    def __init__(
        self, config: Config, world: World, stack: ExitStack, on_commit: Callable[[Checkpoint], None]
    ) -> None:
        self._config, self._world, self._on_commit = config.checkpoint, world, on_commit
        self._directory = RunDirectory(config.run.dir)
        self._mirror: Mirror | None = None
        with world.ranks.sync_errors():
            if self._config.mirror and world.rank == 0:
                timeout = config.parallel.timeout_seconds
                self._mirror = Mirror(self._config.mirror, self._directory, self._config.keep, timeout)
                stack.push(self._close_mirror)
        exports_best = config.eval.patience is not None and config.export.final
        self._keeps_best = self._config.on_best is None or (exports_best and not self._config.on_best)
        self._weights_part = "adapter" if config.adapter else "model"
        self.progress = Progress()
        self._states: dict[str, Stateful] = {"progress": self.progress}
        self.manager = CheckpointManager(
            self._directory.checkpoints,
            self._states,
            keep=self._config.keep,
            background=self._config.background,
            timeout=world.timeout,
            on_commit=self._committed,
        )
        stack.enter_context(self.manager)
        self.saved_step: int | None = None
        self.awaits_evaluation = False  # that save lacks the result of its step's evaluation

    @contextmanager
    def opening(self) -> Iterator[Checkpoint | None]:
        """Yield the newest good checkpoint, on the disk or in the mirror, for the block to check and load.

        Only after the block are damaged checkpoints set aside and downloads moved in, so that a start
        which is refused leaves the run as it was.
        """
        found, fetched = self.manager.survey(), None
        url = self._config.mirror and without_credentials(self._config.mirror)
        with self._mirroring():
            if self._mirror:
                fetched = self._mirror.fetch(found.newest, has_saved=not found.is_empty)
        fetched = self._world.ranks.broadcast(fetched)
        latest = fetched or found.newest
        if latest is None and not found.is_empty:
            raise found.all_damaged(f", and the mirror {url} has none" if url else "")
        try:
            yield latest
        except ConfigError as error:
            if fetched is None:
                raise
            raise ConfigError(
                f"cannot go on from step {fetched.step} of checkpoint.mirror {url}. If that holds another "
                f"run than this config's, give this one a mirror of its own. The cause: {error}"
            ) from None
        if latest:
            self.manager.set_aside(found.damaged, latest.step)
        with self._mirroring(), writing(self._directory.path):
            if self._mirror:
                self._mirror.install()

    def track(
        self,
        metadata: RunMetadata,
        engine: Engine,
        prepared: Mapping[str, Dataset],
        callbacks: Sequence[object],
        method_states: Mapping[str, Stateful],
    ) -> None:
        """`prepared` are the datasets that the objective's `prepare` pass covers, as "train" and "eval"."""
        states = callback_states(callbacks)
        # A program's own code may change anything in an evaluation, even the weights.
        hooks = [each for each in callbacks if hasattr(each, "on_eval") or isinstance(each, Stateful)]
        foreign = any(not type(each).__module__.startswith("torchft.") for each in hooks)
        self._amends = None if foreign or isinstance(engine.objective, Stateful) else ["progress", *states]
        self._metadata, self._saved_at = metadata, time.monotonic()
        self.manager.keep = metadata.config.checkpoint.keep  # a resume may have inherited it
        if self._mirror:
            self._mirror.keep = self.manager.keep
        self._bytes = _BYTES_PER_PARAMETER * sum(x.numel() for x in engine.model_parameters.values())
        self.seconds_to_save = 2 + self._bytes / self._world.size / _BYTES_PER_SECOND

        objective = {"objective": engine.objective} if isinstance(engine.objective, Stateful) else {}
        # A program's state that cannot be saved must fail now, and not after the training.
        take_snapshot({part: state.state_dict() for part, state in {**states, **objective}.items()})
        self._optimizer = RunOptimizerState(
            _as_module(engine.model_parameters | engine.objective_parameters), engine.optimizer
        )
        self._states |= {**states, **method_states}
        self._states[self._weights_part] = ModelState(_as_module(engine.model_parameters))
        self._states["optimizer"] = self._optimizer
        if (buffers := _Buffers(engine.model)).state_dict():
            self._states["buffers"] = buffers
        self._states |= {"scaler": engine.loss_scale} if engine.loss_scale else {}
        self._states |= objective
        self.forward_changes_state = bool(objective) or "buffers" in self._states
        if isinstance(engine.objective, nn.Module):
            self._states["objective"] = _ObjectiveState(engine.objective)
            # Its own state_dict may leave some out.
            held = {x.data_ptr() for x in engine.objective.state_dict().values() if type(x) is torch.Tensor}
            if others := {k: x for k, x in engine.objective_parameters.items() if x.data_ptr() not in held}:
                self._states["objective_parameters"] = ModelState(_as_module(others))
        part = "prepared" if objective else "objective"
        for name, dataset in prepared.items():
            self._states[part if name == "train" else f"{name}_{part}"] = _Extras(dataset)

    def resume(self, checkpoint: Checkpoint, *, keep_prepared: bool, new_eval: bool) -> None:
        """Restore every part, and account for each that only one side has."""
        stored = upgrade(checkpoint.manifest).parts
        saved = set(stored)
        optimizer = stored.get("optimizer", {})
        if optimizer and self._optimizer.lacks_inner_optimizers(optimizer):
            if any(optimizer["state"].values()):
                logger.warning(
                    "%s has no state for the inner optimizers, which start afresh", checkpoint.path
                )
            else:
                saved.discard("optimizer")
        if "optimizer" not in saved and self._config.missing_optimizer == "error":
            raise CheckpointError(
                f"{checkpoint.path} was saved without optimizer state, so the run cannot go on exactly. "
                'To go on with a fresh optimizer, set checkpoint.missing_optimizer = "reset".'
            )
        fresh = {
            part for part in self._states if part.startswith(("optimizer", "objective_", "callback."))
        } - saved
        for part in sorted(fresh):
            logger.warning("%s has no state for %s, which starts afresh", checkpoint.path, part)
        for part in sorted(saved - self._states.keys()):
            logger.warning("%s has state for %s, which this run no longer has", checkpoint.path, part)
        outdated = (_Extras,) * keep_prepared
        fresh |= {part for part, state in self._states.items() if isinstance(state, outdated)}
        self.manager.load(
            checkpoint, parts=[part for part in self._states if part not in {*fresh, "progress"}]
        )
        self.progress.load_state_dict(decode(stored["progress"]))
        self.saved_step, self.awaits_evaluation = checkpoint.step, self.progress.eval_pending
        if new_eval:
            self.progress.forget_evaluations()

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Take the weights of another run's checkpoint, and nothing else. An adapter has them already."""
        ours, theirs = self._metadata, RunMetadata.of(checkpoint)
        has_base = ours.config.adapter or ours.model is None
        if has_base and theirs.base.fingerprint != ours.base.fingerprint:
            raise CheckpointError(
                f"checkpoint.init_from: {checkpoint.path} was trained with another base model."
            )
        if ours.config.adapter is None:
            self.manager.load(checkpoint, parts=[self._weights_part, *self._states.keys() & {"buffers"}])
        logger.info("starting from the weights of %s", checkpoint.path)

    def begin(self) -> None:
        """Drop the weights of steps that will be taken again, and bring the mirror up to date."""
        with self._world.ranks.sync_errors():
            if self._world.rank == 0:
                for step, folder in store.committed(self._directory.checkpoints, store.WEIGHTS).items():
                    if step > self.progress.step:
                        store.remove(folder)
            if self._mirror:
                self._mirror.upload()

    @property
    def seconds_to_upload(self) -> float:
        """This rank's estimate of the wait for the mirror, if the run were to stop now."""
        return self._mirror.seconds_to_finish(self._bytes) if self._mirror else 0.0

    @property
    def seconds_to_stop(self) -> float:
        """What a time limit must leave for the last save and its upload."""
        return self.seconds_to_save + self.seconds_to_upload

    def is_due(self, eval_seconds: float = 0) -> bool:
        """This rank's view: clocks differ, so the ranks vote. `eval_seconds` is of an evaluation to come."""
        progress = self.progress
        # The weights may be what makes the steps fail, and saving them would prune the good checkpoints.
        if progress.diverged_in_a_row:
            return False
        if eval_seconds > self.seconds_to_save or (self._config.on_best and progress.is_best):
            return True
        steps, minutes = self._config.every_steps, self._config.every_minutes
        by_clock = minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes
        return by_clock or (steps is not None and progress.step % steps == 0)

    def save(self, *, before_evaluation: bool = False) -> None:
        """A save before an evaluation is waited for, and the next save of that step completes it."""
        step = self.progress.step
        self.manager.wait()
        again, self.awaits_evaluation = step == self.saved_step, before_evaluation
        if again and self._amends:
            self.manager.amend(step, parts=self._amends, **self._results())
        else:
            parts = [part for part in self._states if part != "optimizer" or self._config.save_optimizer]
            self.manager.save(step, parts=parts, **self._results())
        if before_evaluation:
            self.manager.wait()
        self.saved_step, self._saved_at = step, time.monotonic()

    def keep_if_best(self) -> None:
        """For a step that is not saved whole."""
        if self._keeps_best and self.progress.is_best:
            weights = (self._weights_part, "buffers", "objective_parameters")
            parts = [part for part in self._states if part in weights]
            parts += ["objective"] * isinstance(self._states.get("objective"), _ObjectiveState)
            self.manager.save(self.progress.step, parts=parts, resumable=False, **self._results())

    def flush_mirror(self, *, exported: bool) -> None:
        """Wait until the mirror has all that the disk does. If it cannot be written, all ranks fail."""
        with self._mirroring():
            if self._mirror:
                self._mirror.flush(self._directory.export if exported else self._directory.path)

    def finish_mirroring(self) -> None:
        """After `flush_mirror`: send the status with which the run has ended."""
        with self._mirroring():
            if self._mirror:
                self._mirror.flush_status()

    def _mirroring(self) -> AbstractContextManager[None]:
        """The other ranks wait in this while rank 0 uses the mirror."""
        return self._world.ranks.slow_phase() if self._config.mirror else nullcontext()

    def _results(self) -> dict[str, Any]:
        losses = {"loss": self.progress.loss, "eval_loss": self.progress.fresh_eval_loss}
        return {"metadata": self._metadata.to_dict() | losses, "score": self.progress.fresh_score}

    def _committed(self, checkpoint: Checkpoint) -> None:
        if checkpoint.summary.resumable:
            self._on_commit(checkpoint)
        if self._mirror:
            self._mirror.upload(checkpoint.path)

    def _close_mirror(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._mirror
        if kind is KeyboardInterrupt:
            self._mirror.abandon()
        self._mirror.close()


class _ObjectiveState:
    """Without what it is given later, such as trainer.model, which it would lack when a resume loads it."""

    def __init__(self, objective: nn.Module) -> None:
        self._objective, self._keys = objective, set(objective.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._objective.state_dict().items() if key in self._keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._objective.load_state_dict(state)


class _Buffers:
    """The persistent ones of a user's model, such as running averages. A Llama has none."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = sorted(dict(model.named_buffers()).keys() & model.state_dict().keys())

    def state_dict(self) -> dict[str, Any]:
        return {name: self._model.get_buffer(name) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, buffer in self.state_dict().items():
            buffer.copy_(state[name])


class _Extras(AdaptiveState):
    """What the objective's `prepare` pass found for a dataset's examples."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def state_dict(self) -> dict[str, Any]:
        return {name: torch.from_numpy(rows) for name, rows in self._dataset.extras.items()}

    def template(self, saved: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(saved)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dataset.extras = {name: rows.numpy() for name, rows in state.items()}


def _as_module(parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """A module that holds nothing but these, under these names, whatever a user does to the model."""
    root = nn.Module()
    for name, parameter in parameters.items():
        *path, leaf = name.split(".")
        owner = root
        for part in path:
            if part not in dict(owner.named_children()):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.register_parameter(leaf, parameter)
    return root
