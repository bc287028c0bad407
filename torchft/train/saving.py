"""The run's checkpoint policy: what is saved, when, and what a start restores."""

import logging
import time
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

from torchft.checkpoint.manager import CheckpointManager
from torchft.checkpoint.states import ModelState, OptimizerState
from torchft.checkpoint.store import Checkpoint, find_checkpoint
from torchft.config import CheckpointConfig
from torchft.errors import CheckpointError
from torchft.model.args import ModelArgs
from torchft.ranks import Ranks
from torchft.train.learner import Learner
from torchft.train.progress import Progress

logger = logging.getLogger(__name__)

# run.max_minutes leaves time for the last save: a weight and two moments in fp32, to a slow network disk.
_BYTES_PER_PARAMETER = 12
_BYTES_PER_SECOND = 100e6


def learner_states(learner: Learner, adapter: bool) -> dict[str, Stateful]:
    states: dict[str, Stateful] = {
        "adapter" if adapter else "model": ModelState(learner.model, trainable_only=adapter),
        "optimizer": OptimizerState(learner.model, learner.optimizer),
    }
    return states | ({"scaler": learner.loss_scale} if learner.loss_scale else {})


class Saver:
    def __init__(
        self,
        manager: CheckpointManager,
        parts: list[str],
        config: CheckpointConfig,
        metadata: dict[str, Any],
        trainable_per_rank: int,
    ) -> None:
        self._manager = manager
        self._parts = parts
        self._config = config
        self._metadata = metadata
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self.seconds_to_save = 2 + trainable_per_rank * _BYTES_PER_PARAMETER / _BYTES_PER_SECOND

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore every part, and account for each that only one side has."""
        if "optimizer" not in checkpoint.parts and self._config.missing_optimizer == "error":
            raise CheckpointError(
                f"{checkpoint.path} was saved without optimizer state, so the run cannot go on exactly. "
                'To go on with a fresh optimizer, set checkpoint.missing_optimizer = "reset".'
            )
        optional = {part for part in self._parts if part == "optimizer" or part.startswith("callback.")}
        fresh = optional - set(checkpoint.parts)
        for part in sorted(fresh):
            logger.warning("%s has no state for %s, which starts afresh", checkpoint.path, part)
        for part in sorted(set(checkpoint.parts) - set(self._parts)):
            logger.warning("%s has state for %s, which this run no longer has", checkpoint.path, part)
        self._manager.load(checkpoint, parts=[part for part in self._parts if part not in fresh])
        self.saved_step = checkpoint.step

    def start_from(self, path: str, ranks: Ranks) -> None:
        """Take the weights of another run's checkpoint, and nothing else."""
        with ranks.together():
            found = find_checkpoint(path)
        # If that run is live, ranks may have seen different checkpoints as its newest.
        checkpoint = find_checkpoint(ranks.first(found.path))
        part = "adapter" if "adapter" in self._parts else "model"
        if part not in checkpoint.parts:
            raise CheckpointError(
                f"checkpoint.init_from: this run trains the {part}, and {checkpoint.path} holds none. "
                f"Make a model of it with `torchft export {path} --to DIR --merge`, "
                "and use that as model.source."
            )
        for name, theirs, ours in _must_match(checkpoint.metadata, self._metadata):
            if theirs != ours:
                raise CheckpointError(
                    f"checkpoint.init_from: {checkpoint.path} was trained with another {name}."
                )
        self._manager.load(checkpoint, parts=[part])
        logger.info("starting from the weights of %s", checkpoint.path)

    def is_due(self, progress: Progress) -> bool:
        """This rank's view. Clocks differ, so the ranks vote."""
        # The weights may be what makes the steps fail, and saving them would prune the good checkpoints.
        if progress.diverged_in_a_row:
            return False
        if self._config.on_best and progress.fresh_eval_loss == progress.best_eval_loss:
            return True
        steps, minutes = self._config.every_steps, self._config.every_minutes
        by_clock = minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes
        return by_clock or (steps is not None and progress.step % steps == 0)

    def save(self, progress: Progress) -> None:
        self._manager.save(
            progress.step,
            metadata=self._metadata | {"loss": progress.loss, "eval_loss": progress.fresh_eval_loss},
            score=progress.fresh_eval_loss,
            parts=[part for part in self._parts if part != "optimizer" or self._config.save_optimizer],
        )
        self.saved_step, self._saved_at = progress.step, time.monotonic()


def _must_match(theirs: dict[str, Any], ours: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """What gives weights their meaning, beyond the names and shapes that loading checks."""
    pairs: list[tuple[str, Any, Any]] = [
        ("model configuration", ModelArgs(**theirs["model"]), ModelArgs(**ours["model"]))
    ]
    if "adapter" in ours["config"]:
        pairs += [
            ("base model", theirs["base"]["fingerprint"], ours["base"]["fingerprint"]),
            ("adapter.alpha", theirs["config"]["adapter"]["alpha"], ours["config"]["adapter"]["alpha"]),
        ]
    return pairs
