"""Brings a run back from its mirror, onto a disk that is empty, behind or damaged."""

import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from torchft.checkpoint import store
from torchft.checkpoint.manifest import DamagedCheckpointError
from torchft.checkpoint.mirror_access import LOGS, ROLLOUTS, SCRATCH_PREFIX, MirrorAccess
from torchft.checkpoint.remote import EVAL_FILE, RemoteRun
from torchft.checkpoint.store import Checkpoint
from torchft.errors import CheckpointError, StorageError, TorchftError
from torchft.permissions import make_private
from torchft.time_limit import call_with_time_limit

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CONNECT_SECONDS = 60
_NOT_RETRIED = (TorchftError, PermissionError, FileNotFoundError, NotADirectoryError)


class Restore:
    """Restores a run in two steps: `fetch` downloads into a temporary folder, and `install` moves that in.

    The trainer checks the checkpoint between the two, so that a refused resume leaves the disk as it was.
    """

    def __init__(self, access: MirrorAccess) -> None:
        self._access = access
        self._directory = access.directory
        self._downloads: Path | None = None  # the temporary folder
        self._files: list[str] = []  # the logs and evaluations in it
        self._checkpoints: list[Checkpoint] = []  # the checkpoints in it, newest first

    def fetch(self, local: Checkpoint | None, *, has_saved: bool) -> Checkpoint | None:
        """Download what the disk lacks, and return the mirror's checkpoint if it is newer than `local`.

        `local` is the disk's newest good checkpoint. `has_saved` says whether the disk shows any trace of a
        checkpoint, good or damaged. Another run's mirror is refused. If the store cannot be read, the run
        goes on from `local`. Without `local` that is an error, since a start from step 0 might repeat a run
        that the store holds.
        """
        access = self._access
        failure_times: list[float] = []

        def is_worth_retrying(error: BaseException) -> bool:
            return local is None and isinstance(error, Exception) and not isinstance(error, _NOT_RETRIED)

        def is_out_of_patience(_: RetryCallState) -> bool:
            # Counted from the first failure, so that a long download that breaks off is tried again.
            failure_times.append(time.monotonic())
            return failure_times[-1] - failure_times[0] >= access.patience

        def prepare_retry(attempt: RetryCallState) -> None:
            self.discard()
            access.warn("cannot read the mirror %s: %s. Trying again", access.describe_attempt(attempt))

        retrying = Retrying(
            retry=retry_if_exception(is_worth_retrying),
            stop=is_out_of_patience,
            wait=access.backoff,
            before_sleep=prepare_retry,
            reraise=True,
        )
        try:
            return retrying(self._fetch_once, local, has_saved)
        except TorchftError:
            raise
        except Exception as error:  # each store has errors of its own
            cause = access.describe(error)
        self.discard()
        if local:
            access.warn("cannot read the mirror %s: %s. Going on from the local disk", cause)
            return None
        raise StorageError(
            f"cannot read checkpoint.mirror {access.name}, which may hold this run: {cause}. "
            "Check the URL, the network and the store's credentials"
        )

    def install(self) -> None:
        """Move what `fetch` has downloaded into the run directory.

        The newest checkpoint goes in last, so that a kill never leaves it without its logs and the best step.
        """
        if self._downloads and (self._files or self._checkpoints):
            self._access.write_id()  # it marks the folder as a run's
            for name in self._files:
                if name == ROLLOUTS or EVAL_FILE.fullmatch(name):  # they quote data that may be private
                    make_private(self._downloads / name)
                target = self._directory.path / name
                target.parent.mkdir(exist_ok=True)
                shutil.move(self._downloads / name, target)
            for checkpoint in reversed(self._checkpoints):
                _commit_download(checkpoint, self._directory.checkpoints)
        self.discard()

    def discard(self) -> None:
        """Delete whatever has been downloaded and not installed."""
        if self._downloads:
            shutil.rmtree(self._downloads, ignore_errors=True)
        self._downloads = None
        self._files = []
        self._checkpoints = []

    def _fetch_once(self, local: Checkpoint | None, has_saved: bool) -> Checkpoint | None:
        """Make one attempt at `fetch`, and let the store's errors through."""
        access = self._access
        remote = self._ask_store(access.connect, min(_CONNECT_SECONDS, access.timeout))
        never_saved = not has_saved and self._directory.status().get("checkpoint") is None
        if never_saved and remote.id:
            self._adopt_or_replace(remote, remote.id)
        access.check_owner(remote)
        for name, reason in remote.damaged.items():
            self._pass_over(name, reason)

        downloads = Path(mkdtemp(prefix=SCRATCH_PREFIX, dir=self._directory.path))
        self._downloads = downloads
        newer = self._download_newer(remote, local, downloads)
        start = newer or local
        if start is None:
            if access.damaged:
                raise CheckpointError(
                    f"every checkpoint in the mirror {access.name} is damaged:\n"
                    + "".join(f"  {reason}\n" for reason in access.damaged.values())
                    + "Restore one from a backup, or start again with another mirror"
                )
            return None

        best = store.best_up_to(start.step, list(remote.checkpoints.values()))
        if best and best.step < start.step and not _is_intact(self._directory.path / best.path):
            self._download(remote, best, downloads)

        evaluations = [name for name, step in remote.evaluations().items() if step <= start.step]
        files = [*(remote.files.keys() & LOGS), *evaluations]
        # The disk's own files are as recent as the mirror's, unless the mirror has a newer checkpoint.
        self._files = [name for name in files if newer or not (self._directory.path / name).exists()]
        self._ask_store(lambda: remote.get_files(self._files, downloads), access.timeout)
        return newer

    def _adopt_or_replace(self, remote: RemoteRun, remote_id: str) -> None:
        """Decide what a disk that has never saved makes of the run that the mirror holds.

        A run with a checkpoint becomes this run. A run that never saved one is replaced by this run.
        """
        access = self._access
        status = self._ask_store(lambda: remote.read_json("status.json"), access.timeout)
        if remote.resumable() or remote.damaged:
            access.id = remote_id
        elif status.get("checkpoint") is not None:
            raise CheckpointError(
                f"checkpoint.mirror {access.name} holds a run that was saved at step {status['checkpoint']}, "
                "but its checkpoints are gone. Restore them, or start again with another mirror"
            )
        else:
            access.replaced_id = remote_id
            logger.warning("the run in the mirror %s has no checkpoint, and is replaced", access.name)

    def _download_newer(
        self, remote: RemoteRun, local: Checkpoint | None, downloads: Path
    ) -> Checkpoint | None:
        """Download the mirror's newest good checkpoint, if there is one of a later step than `local`."""
        for checkpoint in remote.resumable():
            if local is None or checkpoint.step > local.step:
                copy = self._download(remote, checkpoint, downloads)
                if copy:
                    return copy
        return None

    def _download(self, remote: RemoteRun, checkpoint: Checkpoint, downloads: Path) -> Checkpoint | None:
        """Download and verify one of the mirror's checkpoints. Return the copy, or None if it is damaged."""
        logger.info("downloading %s from %s", checkpoint.path.name, self._access.name)
        folder = downloads / checkpoint.path
        try:
            self._ask_store(lambda: remote.get_checkpoint(checkpoint, downloads), self._access.timeout)
            store.open_checkpoint(folder).verify()
        except DamagedCheckpointError as error:
            self._pass_over(checkpoint.path.name, str(error).replace(f"{downloads}/", ""))
            shutil.rmtree(folder, ignore_errors=True)
            return None
        # Two levels below the run directory, as in checkpoints/: that is how a checkpoint finds its run.
        folder = folder.rename(downloads / folder.name.removeprefix(store.REPLACED))
        copy = store.open_checkpoint(folder)
        self._checkpoints.append(copy)
        return copy

    def _pass_over(self, name: str, reason: str) -> None:
        """Record that the mirror's checkpoint `name` is damaged, and warn of it the first time."""
        if name not in self._access.damaged:
            logger.warning("in the mirror %s, %s. It is PASSED OVER", self._access.name, reason)
        self._access.damaged[name] = reason

    def _ask_store(self, request: Callable[[], T], seconds: float) -> T:
        """Return the result of `request()`, or raise TimeoutError once the store is silent for `seconds`."""
        return call_with_time_limit(request, seconds, progress_at=lambda: self._access.progress_at)


def _commit_download(download: Checkpoint, directory: Path) -> None:
    """Move a downloaded checkpoint into a directory of checkpoints, as safely as a save is committed."""
    with store.staging(directory, download.step):
        # A checkpoint of this name is on the disk only if it is damaged: otherwise none was downloaded.
        damaged = directory / download.path.name
        if damaged.exists():
            store.quarantine(damaged)
        for file in download.path.iterdir():
            shutil.move(file, store.staging_folder(directory, download.step))
        prefix = "" if download.summary.resumable else store.WEIGHTS
        store.commit(directory, download.step, prefix)


def _is_intact(folder: Path) -> bool:
    """Whether `folder` holds a checkpoint whose files all match their hashes."""
    try:
        store.open_checkpoint(folder).verify()
    except CheckpointError:
        return False
    return True
