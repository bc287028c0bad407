"""What an upload sends to the mirror, and in which order, so that a cut at any point leaves a whole run."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from torchft.checkpoint import store
from torchft.checkpoint.mirror_access import LOGS, SCRATCH_PREFIX, MirrorAccess
from torchft.checkpoint.remote import EVAL_FILE, RemoteRun
from torchft.checkpoint.store import Checkpoint
from torchft.errors import StorageError
from torchft.run_dir import MIRROR_ID


class Uploader:
    """Copies a run directory to its mirror, while the run goes on writing to that directory.

    It is made once the run has resumed, and is then used by the mirror's thread alone. A round of uploads is
    `send_latest` and then `send_older` for each checkpoint in `missing`. Either may block or fail.
    """

    def __init__(self, access: MirrorAccess) -> None:
        self._access = access
        self._directory = access.directory
        self._remote: RemoteRun | None = None
        # The step that the run resumed from, until the mirror has been set back to it.
        self._rewind_to: int | None = self._newest_step()
        self._local: dict[Path, Checkpoint] = {}  # the disk's checkpoints, to save reading manifests again
        self._sent_evaluations = self._evaluations()
        self.missing: list[Checkpoint] = []  # what the mirror lacked when this round began, oldest first

    def disconnect(self) -> None:
        """Forget the connection, so that the next upload connects and lists the store again."""
        self._remote = None

    def send_status(self) -> None:
        """Send status.json alone."""
        file = self._directory.status_file
        self._claim().put_file(file, file.name)

    def send_latest(self, changed: set[Path], keep: int) -> list[Checkpoint]:
        """Send all that a resume would need, and return the checkpoints among it: the newest and the best.

        `changed` are the folders that the run has written since the last round. The logs go before the
        checkpoints, so that the mirror never has a checkpoint without them. The mirror is the run's copy in a
        remote store, and holds `keep` checkpoints.
        """
        remote = self._claim()
        with self._scratch() as scratch:
            # Copied first and sent last, the status never claims more than the mirror holds.
            status = _copy(self._directory.status_file, scratch)
            with self._locked():
                self.missing = self._find_missing(remote, changed, keep)
                step = self._newest_step()
                best = store.best_up_to(step, list(self._local.values()))
                urgent = [_link(each, scratch) for each in self.missing if each is best or each.step == step]
            self._send_logs(remote, scratch)
            self._send_evaluations(remote)
            for checkpoint in urgent:
                remote.put_checkpoint(checkpoint)
            remote.prune(keep)
            if self._directory.export in changed:
                remote.put_export(self._directory.export)
            if status:
                remote.put_file(status, status.name)
        return urgent

    def send_older(self, checkpoint: Checkpoint, keep: int) -> None:
        """After `send_latest`, send one of `missing`, unless that has sent it or the run has pruned it."""
        remote = self._remote
        assert remote is not None
        if remote.has(checkpoint):
            return
        with self._scratch() as scratch:
            with self._locked():
                if not checkpoint.path.exists():
                    return
                linked = _link(checkpoint, scratch)
            remote.put_checkpoint(linked)
        remote.prune(keep)

    def end_round(self) -> None:
        """Close a round that has succeeded, with a warning if the store refused to delete a file in it."""
        self.missing = []
        if self._remote and self._remote.undeleted:
            self._access.warn(
                "the mirror %s would not delete %s, so it grows past checkpoint.keep. Give its credentials "
                "the right to delete",
                self._remote.undeleted[0],
            )
            self._remote.undeleted = []

    def _claim(self) -> RemoteRun:
        """Return a connection to the store, once the store is known to be this run's and not ahead of it.

        The first time, the store is marked with the run's id, and set back to the step of the resume.
        """
        access = self._access
        if self._remote and self._remote.read_id() == access.id:
            return self._remote
        remote = access.connect()
        access.check_owner(remote)
        step = self._newest_step()
        for checkpoint in remote.resumable():
            if checkpoint.step > step and checkpoint.path.name not in access.damaged:
                raise StorageError(f"it holds step {checkpoint.step}, which this run has yet to reach")
        if remote.id != access.id:
            remote.put_file(access.id_file, MIRROR_ID)
        if self._rewind_to is not None:
            remote.rewind(self._rewind_to, access.damaged)
            self._rewind_to = None
        self._remote = remote
        return remote

    def _find_missing(self, remote: RemoteRun, changed: set[Path], keep: int) -> list[Checkpoint]:
        """The disk's checkpoints that the mirror lacks and would not prune at once, oldest first."""
        folders = store.all_committed(self._directory.checkpoints)
        known = {path: each for path, each in self._local.items() if path not in changed}
        known |= {each.path: each for each in store.readable(set(folders) - known.keys())}
        self._local = {path: known[path] for path in folders if path in known}

        both = remote.checkpoints | {path.name: each for path, each in self._local.items()}
        pruned = store.superfluous((each.summary for each in both.values()), keep)
        wanted = (each for each in self._local.values() if each.summary not in pruned)
        return [each for each in wanted if not remote.has(each) and each.has_all_files()]

    def _send_logs(self, remote: RemoteRun, scratch: Path) -> None:
        """Send the run's id, config and logs, by way of copies in the folder `scratch`."""
        # The id goes again, since a rule that expires a bucket's old objects would take it first.
        for name in (MIRROR_ID, "config.toml", *LOGS):
            file = self._directory.path / name
            copy = _copy(file, scratch)
            if copy:
                remote.put_file(copy, name, private=_is_private(file))

    def _send_evaluations(self, remote: RemoteRun) -> None:
        """Send the files of evals/ that are new or rewritten, or that the store lacks or has cut short."""
        for name, written_at in self._evaluations().items():
            file = self._directory.path / name
            is_whole = remote.files.get(name) == file.stat().st_size
            if not is_whole or self._sent_evaluations.get(name) != written_at:
                remote.put_file(file, name, private=_is_private(file.parent))
                self._sent_evaluations[name] = written_at

    def _evaluations(self) -> dict[str, int]:
        """The modification time of each evaluation's file on the disk, by its path within the run."""
        files = {f"evals/{file.name}": file for file in self._directory.path.glob("evals/*")}
        return {name: files[name].stat().st_mtime_ns for name in sorted(files) if EVAL_FILE.fullmatch(name)}

    def _newest_step(self) -> int:
        """The step of the disk's newest checkpoint that can be resumed from, or -1."""
        return max(store.committed(self._directory.checkpoints), default=-1)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold off commits and pruning. A save waits for this, so the block must not use the store."""
        self._directory.checkpoints.mkdir(exist_ok=True)
        with store.locked(self._directory.checkpoints, wait=True):
            yield

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Yield a temporary folder. It is inside the run directory, since hard links cannot leave a disk."""
        with TemporaryDirectory(
            prefix=SCRATCH_PREFIX, dir=self._directory.path, ignore_cleanup_errors=True
        ) as name:
            yield Path(name)


def _is_private(path: Path) -> bool:
    """Whether the run has closed this file or folder to other users, as it does for private data."""
    return not path.stat().st_mode & stat.S_IROTH


def _copy(file: Path, folder: Path) -> Path | None:
    """Copy `file` into `folder` if it exists, so that the run cannot change it during its upload."""
    return Path(shutil.copyfile(file, folder / file.name)) if file.exists() else None


def _link(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Copy `checkpoint` into `folder` by hard links, so that a pruning cannot end its upload.

    A file system without hard links gets the checkpoint itself. There a pruning may cost an attempt.
    """
    path = checkpoint.path
    with suppress(OSError):
        path = shutil.copytree(path, folder / path.name, copy_function=os.link)
    return store.open_checkpoint(path)
