"""CheckpointManager: saves in the background, and resumes from the newest good checkpoint."""

import atexit
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful

from torchft.checkpoint.loading import load_states
from torchft.checkpoint.recovery import newest_good, open_verified
from torchft.checkpoint.saving import save_snapshot
from torchft.checkpoint.snapshot import HostBuffers, take_apart
from torchft.checkpoint.store import Checkpoint, find_checkpoint
from torchft.checkpoint.values import encode
from torchft.errors import CheckpointError
from torchft.ranks import Ranks

logger = logging.getLogger(__name__)


class CheckpointManager:
    """Keeps checkpoints of `states`, the named parts of a run, in `directory`.

    Under a process group, every rank makes one and calls the same methods in the same order. The `keep`
    newest checkpoints stay, and the one with the lowest score. `timeout` bounds a rank's wait for the others.
    `on_commit` is called with each new checkpoint, from whichever method first finds it committed.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        states: Mapping[str, Stateful],
        *,
        keep: int = 3,
        background: bool = True,
        timeout: timedelta | None = None,
        on_commit: Callable[[Checkpoint], object] | None = None,
    ) -> None:
        if keep < 1:
            raise CheckpointError(f"keep is {keep}, and must be 1 or more")
        self.directory = Path(directory).expanduser().absolute()
        self._states = states
        self._keep, self._background, self._on_commit = keep, background, on_commit
        alone = dist.is_initialized() and dist.get_backend() == "fake"
        self._ranks = Ranks(timeout, alone=alone)
        # Collectives from two threads on one group would pair up at random.
        self._writer_ranks = Ranks(timeout, alone=alone)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._buffers = HostBuffers()
        self._in_flight: Future[Checkpoint] | None = None
        self._verified: Checkpoint | None = None
        self._closed = False

    def save(
        self,
        step: int,
        *,
        metadata: Mapping[str, Any] | None = None,
        score: float | None = None,
        parts: Iterable[str] | None = None,
    ) -> None:
        """Save all parts, or those named, replacing any checkpoint of this step.

        In the background, it returns once the previous save is committed and the state is copied.
        """
        self.wait()
        self._verified = None
        with self._ranks.together():
            if not isinstance(step, int) or step < 0:
                raise CheckpointError(f"the step is {step!r}, and must be an int of 0 or more")
            snapshot = take_apart({part: state.state_dict() for part, state in self._select(parts).items()})
            if self._background:
                snapshot.shards = self._buffers.copy(snapshot.shards)
            write = partial(
                save_snapshot,
                snapshot,
                self.directory,
                self._writer_ranks,
                step=step,
                score=float(score) if score is not None and math.isfinite(score) else None,
                metadata=encode(metadata or {}, ("metadata",)),
                keep=self._keep,
            )
        if self._background:
            self._in_flight = self._writer.submit(write)
            atexit.register(self._wait_alone)
        else:
            self._announce(write())

    def poll(self) -> None:
        """If the background save has ended, raise its failure or call `on_commit`. Call it at each step."""
        if self._in_flight is not None and not self._ranks.any(not self._in_flight.done())[0]:
            self.wait()

    def wait(self) -> None:
        """Wait for the background save, then raise its failure or call `on_commit`."""
        if self._closed:
            raise CheckpointError("this CheckpointManager is closed. Make a new one")
        if self._in_flight is None:
            return
        # Waited for first, so that after a KeyboardInterrupt here the save is still known to be in flight.
        self._in_flight.exception()
        ended, self._in_flight = self._in_flight, None
        atexit.unregister(self._wait_alone)
        self._announce(ended.result())

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint whose hashes match, or None in a new directory.

        Newer, damaged ones are set aside with a warning. If all are damaged, that is an error.
        """
        self.wait()
        self._verified = newest_good(self.directory, self._ranks)
        return self._verified

    def load(
        self,
        checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
        *,
        parts: Iterable[str] | None = None,
    ) -> Checkpoint | None:
        """Load all parts, or those named, from `checkpoint` or else from `latest()`, and return it."""
        self.wait()
        states = self._select(parts)
        if checkpoint is None:
            checkpoint = self.latest()
            if checkpoint is None:
                return None
        elif not isinstance(checkpoint, Checkpoint) or checkpoint is not self._verified:
            with self._ranks.together():
                named = checkpoint if isinstance(checkpoint, Checkpoint) else find_checkpoint(checkpoint)
            checkpoint = open_verified(self._ranks.first(named.path), self._ranks)
        load_states(checkpoint, states, self._ranks)
        return checkpoint

    def close(self) -> None:
        """Wait for the background save, and free the host buffers and the process groups."""
        try:
            while self._in_flight is not None:
                self.wait()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._release()

    def _select(self, parts: Iterable[str] | None) -> dict[str, Stateful]:
        names = list(self._states if parts is None else parts)
        if unknown := [name for name in names if name not in self._states]:
            raise CheckpointError(
                f'there is no part "{unknown[0]}". The parts are: {", ".join(self._states)}'
            )
        for name in names:
            _check_stateful(name, self._states[name])
        return {name: self._states[name] for name in names}

    def _announce(self, checkpoint: Checkpoint) -> None:
        if self._on_commit is not None:
            self._on_commit(checkpoint)

    def _wait_alone(self) -> None:
        """Let the save end when another error is on its way out, or the program ends without `close`."""
        if self._in_flight is not None and (error := self._in_flight.exception()) is not None:
            logger.warning("the last checkpoint was not saved: %s", error)
        self._in_flight = None

    def _release(self) -> None:
        self._wait_alone()
        atexit.unregister(self._wait_alone)
        self._closed = True
        self._writer.shutdown()
        self._buffers = HostBuffers()
        self._ranks.close()
        self._writer_ranks.close()


def _check_stateful(part: str, state: object) -> None:
    if isinstance(state, torch.optim.Optimizer):
        raise CheckpointError(
            f'"{part}" is a bare optimizer, which has no state to load into. '
            "Give OptimizerState(model, optimizer) in its place"
        )
    if not isinstance(state, Stateful):
        raise CheckpointError(f'"{part}" needs the methods state_dict and load_state_dict')
