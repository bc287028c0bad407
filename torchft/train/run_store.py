"""Where a run's checkpoints are kept: in its folder, and in its mirror."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch.distributed.checkpoint.stateful import Stateful

from torchft.checkpoint import store
from torchft.checkpoint.manager import CheckpointManager
from torchft.checkpoint.mirror import Mirror
from torchft.checkpoint.store import Checkpoint
from torchft.checkpoint.writer import writing
from torchft.config import Config
from torchft.distributed.process_groups import World
from torchft.errors import ConfigError
from torchft.run_dir import RunDirectory
from torchft.urls import without_credentials


class RunStore:
    """A run's `CheckpointManager`, with the mirror that rank 0 keeps. It does not decide when to save.

    It is made before the model, since the newest checkpoint says what to build. `track` then gives it the
    parts to save. What needs closing goes on `stack`.
    """

    def __init__(self, config: Config, world: World, stack: ExitStack) -> None:
        settings = config.checkpoint
        self._ranks = world.ranks
        self._directory = RunDirectory(config.run.dir)
        self._mirror_url = settings.mirror and without_credentials(settings.mirror)
        self._mirror: Mirror | None = None
        with world.ranks.sync_errors():
            if settings.mirror and world.rank == 0:
                timeout = config.parallel.timeout_seconds
                self._mirror = Mirror(settings.mirror, self._directory, settings.keep, timeout)
                stack.push(self._close_mirror)
        self._states: dict[str, Stateful] = {}
        self._on_commit: Callable[[Checkpoint], None] | None = None
        self.manager = CheckpointManager(
            self._directory.checkpoints,
            self._states,
            keep=settings.keep,
            background=settings.background,
            timeout=world.timeout,
            on_commit=self._committed,
        )
        stack.enter_context(self.manager)

    @contextmanager
    def opening(self) -> Iterator[Checkpoint | None]:
        """Yield the newest good checkpoint, on the disk or in the mirror, for the block to check and load.

        Only after the block are damaged checkpoints set aside and downloads moved in, so that a start
        which is refused leaves the run as it was.
        """
        found = self.manager.survey()
        fetched = None
        with self._mirroring():
            if self._mirror:
                fetched = self._mirror.fetch(found.newest, has_saved=not found.is_empty)
        fetched = self._ranks.broadcast(fetched)
        latest = fetched or found.newest
        if latest is None and not found.is_empty:
            raise found.all_damaged(
                f", and the mirror {self._mirror_url} has none" if self._mirror_url else ""
            )
        try:
            yield latest
        except ConfigError as error:
            if fetched is None:
                raise
            raise ConfigError(
                f"cannot go on from step {fetched.step} of checkpoint.mirror {self._mirror_url}. If that "
                "holds another run than this config's, give this one a mirror of its own. "
                f"The cause: {error}"
            ) from None
        if latest:
            self.manager.set_aside(found.damaged, latest.step)
        with self._mirroring(), writing(self._directory.path):
            if self._mirror:
                self._mirror.install()

    def track(
        self, states: Mapping[str, Stateful], keep: int, on_commit: Callable[[Checkpoint], None]
    ) -> None:
        """Set the parts of each checkpoint, and how many checkpoints stay, which a resume may have inherited.

        `on_commit` is called when a checkpoint that the run could resume from is complete on disk.
        """
        self._states.update(states)
        self._on_commit = on_commit
        self.manager.keep = keep
        if self._mirror:
            self._mirror.keep = keep

    def begin(self, step: int) -> None:
        """Drop the weights of steps after `step`, which will be taken again, and update the mirror."""
        with self._ranks.sync_errors():
            if self._ranks.rank == 0:
                for later, folder in store.committed(self._directory.checkpoints, store.WEIGHTS).items():
                    if later > step:
                        store.remove(folder)
            if self._mirror:
                self._mirror.upload()

    def seconds_to_upload(self, checkpoint_bytes: int) -> float:
        """Return this rank's estimate of the wait for the mirror, if one more checkpoint were saved now."""
        return self._mirror.seconds_to_finish(checkpoint_bytes) if self._mirror else 0.0

    def flush_mirror(self, *, exported: bool) -> None:
        """Wait until the mirror has all that the disk does. If it cannot be written, all ranks fail."""
        with self._mirroring():
            if self._mirror:
                self._mirror.flush(self._directory.export if exported else self._directory.path)

    def finish_mirroring(self) -> None:
        """Send the status with which the run has ended. This comes after `flush_mirror`."""
        with self._mirroring():
            if self._mirror:
                self._mirror.flush_status()

    def _mirroring(self) -> AbstractContextManager[None]:
        """Return the context in which the other ranks wait while rank 0 uses the mirror."""
        return self._ranks.slow_phase() if self._mirror_url else nullcontext()

    def _committed(self, checkpoint: Checkpoint) -> None:
        """Announce a checkpoint that is complete on disk, and start its upload."""
        if self._on_commit and checkpoint.summary.resumable:
            self._on_commit(checkpoint)
        if self._mirror:
            self._mirror.upload(checkpoint.path)

    def _close_mirror(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Close the mirror as the run ends. After Ctrl-C, uploads that are under way are not waited for."""
        assert self._mirror
        if error_type is KeyboardInterrupt:
            self._mirror.abandon()
        self._mirror.close()
