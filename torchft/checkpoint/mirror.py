"""checkpoint.mirror: restores a run from a store, and keeps the copy there current from a thread."""

import logging
import math
import os
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from torchft.atomic_write import replacing
from torchft.checkpoint import store
from torchft.checkpoint.manifest import DamagedCheckpointError
from torchft.checkpoint.remote import EVAL_FILE, RemoteRun, check_url
from torchft.checkpoint.store import Checkpoint
from torchft.errors import CheckpointError, ConfigError, StorageError, TorchftError
from torchft.permissions import make_private
from torchft.run_dir import MIRROR_ID, RunDirectory
from torchft.time_limit import call_with_time_limit
from torchft.urls import describe_error, without_credentials

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ROLLOUTS = "rollouts.jsonl"
# A start writes the config and the status anew, so only these come back, with the evaluations.
_LOGS = ("metrics.jsonl", "events.jsonl", _ROLLOUTS, "wandb_id", "mlflow_id")
_SCRATCH = ".mirror-"
_NOT_RETRIED = (TorchftError, PermissionError, FileNotFoundError, NotADirectoryError)

_PATIENCE_SECONDS = 60  # with a failing store, at the start and at exit
_CONNECT_SECONDS = 60
_BEHIND_SECONDS = 5
_SECONDS_BETWEEN_WARNINGS = 60
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 15
_BYTES_PER_SECOND = 50e6  # assumed until the upload of a checkpoint has been timed


class Mirror:
    """For rank 0 alone. `timeout` bounds a wait for a transfer that makes no progress."""

    def __init__(self, url: str, directory: RunDirectory, keep: int, timeout: float) -> None:
        check_url(url, directory.path)
        self._url, self.name = url, without_credentials(url)
        self._directory, self.keep, self._timeout = directory, keep, timeout
        self._status_file = directory.path / "status.json"
        self._id_file = directory.path / MIRROR_ID
        self._id = (self._id_file.exists() and self._id_file.read_text().strip()) or secrets.token_hex(16)
        self._replaced_id: str | None = None  # of a run that never got as far as a checkpoint
        self._damaged: dict[str, str] = {}  # the reason for each that a restore passed over
        self._downloads: Path | None = None  # where what `fetch` got waits for `install`
        self._fetched_files: list[str] = []
        self._fetched_checkpoints: list[Checkpoint] = []
        for leftover in directory.path.glob(f"{_SCRATCH}*"):
            shutil.rmtree(leftover, ignore_errors=True)

        # The thread's own, once it runs.
        self._remote: RemoteRun | None = None
        self._rewind_to: int | None = None
        self._local: dict[Path, Checkpoint] = {}  # saves reading manifests again
        self._sent: dict[str, int] = {}  # when each evaluation's file was written
        self._slowest_round = self._slowest_checkpoint = 0.0  # in seconds, of those that succeeded
        self._lacking = 0  # how many checkpoints the round in progress has set out to send

        self._changed = threading.Condition()
        self._pending: set[Path] = set()
        self._sending: set[Path] = set()
        self._started = self._closed = self._must_list = False
        self._cause: str | None = None  # of the last attempt, if it failed
        self._sending_since = self._failing_since = self._failed_at = self._progress_at = -math.inf
        self._warned_at: dict[str, float] = {}

    def fetch(self, local: Checkpoint | None, *, has_saved: bool) -> Checkpoint | None:
        """Download what the disk lacks, and return the checkpoint that is newer than `local`, if any.

        The run directory stays as it is until `install`. Another run's mirror is refused. `has_saved` says
        whether the disk shows any trace of a checkpoint, good or damaged.
        """
        failure_times: list[float] = []

        def is_worth_retrying(error: BaseException) -> bool:
            return not local and isinstance(error, Exception) and not isinstance(error, _NOT_RETRIED)

        def is_out_of_patience(_: RetryCallState) -> bool:
            # Counted from the first failure, so that a long download that breaks off is tried again.
            failure_times.append(time.monotonic())
            return failure_times[-1] - failure_times[0] >= _PATIENCE_SECONDS

        def prepare_retry(state: RetryCallState) -> None:
            self._discard_downloads()
            self._warn("cannot read the mirror %s: %s. Trying again", self._cause_of(state))

        retrying = Retrying(
            retry=retry_if_exception(is_worth_retrying),
            stop=is_out_of_patience,
            wait=wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE),
            before_sleep=prepare_retry,
            reraise=True,
        )
        try:
            return retrying(self._fetch, local, has_saved)
        except TorchftError:
            raise
        except Exception as error:  # each store has its own
            cause = describe_error(error, self._url)
        self._discard_downloads()
        if local:
            self._warn("cannot read the mirror %s: %s. Going on from the local disk", cause)
            return None
        raise StorageError(
            f"cannot read checkpoint.mirror {self.name}, which may hold this run: {cause}. "
            "Check the URL, the network and the store's credentials"
        )

    def install(self) -> None:
        """Move what `fetch` has downloaded into the run directory.

        The newest checkpoint goes in last, so that a kill never leaves it without its logs and the best.
        """
        directory = self._directory
        if self._downloads and (self._fetched_files or self._fetched_checkpoints):
            self._write_id()  # it marks the folder as a run's
            for name in self._fetched_files:
                if name == _ROLLOUTS or EVAL_FILE.fullmatch(name):  # they quote data that may be private
                    make_private(self._downloads / name)
                (directory.path / name).parent.mkdir(exist_ok=True)
                shutil.move(self._downloads / name, directory.path / name)
            for each in reversed(self._fetched_checkpoints):
                with store.staging(directory.checkpoints, each.step):
                    if (damaged := directory.checkpoints / each.path.name).exists():
                        store.quarantine(damaged)
                    for file in each.path.iterdir():
                        shutil.move(file, store.staging_folder(directory.checkpoints, each.step))
                    prefix = "" if each.summary.resumable else store.WEIGHTS
                    store.commit(directory.checkpoints, each.step, prefix)
        self._discard_downloads()

    def upload(self, *folders: Path) -> None:
        """Have the mirror brought up to date. `folders` have changed: checkpoints, or the export."""
        with self._changed:
            if not self._started:
                self._started, self._sent = True, self._evals()
                self._rewind_to = max(store.committed(self._directory.checkpoints), default=-1)
                self._write_id()
                threading.Thread(target=self._work, name="torchft-mirror", daemon=True).start()
            self._pending.update(folders or [self._directory.path])
            behind = sum(folder.name.startswith("step-") for folder in self._pending | self._sending)
            if self._sending and behind > 1 and time.monotonic() - self._sending_since > _BEHIND_SECONDS:
                self._warn("the mirror %s is %d checkpoints behind, and may skip some", behind)
            self._changed.notify_all()

    def seconds_to_finish(self, checkpoint_bytes: int) -> float:
        """An estimate, with a margin, of the wait for the checkpoints still to be sent and for one more."""
        with self._changed:
            queued = self._lacking + sum("step-" in folder.name for folder in self._pending)
        untimed = 2 * self._slowest_round + checkpoint_bytes / _BYTES_PER_SECOND
        return (self._slowest_checkpoint or untimed) * (1.5 + min(queued, self.keep))

    def flush(self, *folders: Path) -> None:
        """Wait until the mirror holds all that the disk does, or raise. What it has lost is sent again."""
        with self._changed:
            self._must_list = True
            # A run that fails may not have announced its last checkpoint.
            last = store.all_committed(self._directory.checkpoints)[-1:]
            self.upload(self._directory.path, *last, *folders)
        logger.info("waiting for the upload to %s", self.name)
        self._wait_or_raise()

    def flush_status(self) -> None:
        """Send status.json alone, after a `flush`, and end the uploads."""
        self.upload(self._status_file)
        self._wait_or_raise()
        self.abandon()

    def close(self) -> None:
        """Send what is left of a run that has failed. That error matters more than one of the upload's."""
        try:
            if self._started and not self._closed:
                self.flush()
        except StorageError as error:
            logger.warning("%s", error)
        finally:
            self.abandon()

    def abandon(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._discard_downloads()

    def _wait_or_raise(self) -> None:
        if cause := self._wait():
            self.abandon()
            raise StorageError(
                f"the last upload to {self.name} FAILED: {cause}. "
                f"Keep {self._directory.path}: the same command uploads what is missing"
            )

    def _wait(self) -> str | None:
        """Until all is sent. Returns the cause if it gives up."""
        began = time.monotonic()
        with self._changed:
            while self._pending or self._sending:
                if self._cause and self._failed_at - max(began, self._failing_since) >= _PATIENCE_SECONDS:
                    return self._cause
                if time.monotonic() - max(began, self._progress_at) > self._timeout:
                    return self._cause or "no answer"
                self._changed.wait(0.1)
        return None

    def _fetch(self, local: Checkpoint | None, has_saved: bool) -> Checkpoint | None:
        remote = self._watch(self._connect, min(_CONNECT_SECONDS, self._timeout))
        never_saved = not has_saved and self._directory.status().get("checkpoint") is None
        if never_saved and remote.id:
            status = self._watch(lambda: remote.read_json("status.json"), self._timeout)
            if remote.resumable() or remote.damaged:
                self._id = remote.id
            elif (step := status.get("checkpoint")) is not None:
                raise CheckpointError(
                    f"checkpoint.mirror {self.name} holds a run that was saved at step {step}, but its "
                    "checkpoints are gone. Restore them, or start again with another mirror"
                )
            else:
                self._replaced_id = remote.id
                logger.warning("the run in the mirror %s has no checkpoint, and is replaced", self.name)
        self._check_owner(remote)
        for name, reason in remote.damaged.items():
            self._pass_over(name, reason)

        self._downloads = downloads = Path(mkdtemp(prefix=_SCRATCH, dir=self._directory.path))
        later = (each for each in remote.resumable() if local is None or each.step > local.step)
        newer = next(filter(None, (self._download(remote, each, downloads) for each in later)), None)
        if (start := newer or local) is None:
            if self._damaged:
                raise CheckpointError(
                    f"every checkpoint in the mirror {self.name} is damaged:\n"
                    + "".join(f"  {reason}\n" for reason in self._damaged.values())
                    + "Restore one from a backup, or start again with another mirror"
                )
            return None

        best = _best_up_to(start.step, list(remote.checkpoints.values()))
        if best and best.step < start.step and not _is_intact(self._directory.path / best.path):
            self._download(remote, best, downloads)
        evals = filter(None, map(EVAL_FILE.fullmatch, remote.files))
        files = [*(remote.files.keys() & _LOGS), *(x[0] for x in evals if int(x[1]) <= start.step)]
        self._fetched_files = [name for name in files if newer or not (self._directory.path / name).exists()]
        self._watch(lambda: remote.get_files(self._fetched_files, downloads), self._timeout)
        return newer

    def _download(self, remote: RemoteRun, checkpoint: Checkpoint, downloads: Path) -> Checkpoint | None:
        """The verified copy, or None if the checkpoint is damaged."""
        logger.info("downloading %s from %s", checkpoint.path.name, self.name)
        folder = downloads / checkpoint.path
        try:
            self._watch(lambda: remote.get_checkpoint(checkpoint, downloads), self._timeout)
            store.open_checkpoint(folder).verify()
        except DamagedCheckpointError as error:
            self._pass_over(checkpoint.path.name, str(error).replace(f"{downloads}/", ""))
            shutil.rmtree(folder, ignore_errors=True)
            return None
        # Two levels below the run directory, as in checkpoints/: that is how a checkpoint finds its run.
        folder = folder.rename(downloads / folder.name.removeprefix(store.REPLACED))
        self._fetched_checkpoints.append(store.open_checkpoint(folder))
        return self._fetched_checkpoints[-1]

    def _discard_downloads(self) -> None:
        if self._downloads:
            shutil.rmtree(self._downloads, ignore_errors=True)
        self._downloads, self._fetched_files, self._fetched_checkpoints = None, [], []

    def _pass_over(self, name: str, reason: str) -> None:
        if name not in self._damaged:
            logger.warning("in the mirror %s, %s. It is PASSED OVER", self.name, reason)
        self._damaged[name] = reason

    def _watch(self, action: Callable[[], T], seconds: float) -> T:
        """In a daemon thread, since a store that never answers cannot be interrupted."""
        self._note_progress()
        return call_with_time_limit(action, seconds, progress_at=lambda: self._progress_at)

    def _work(self) -> None:
        retrying = Retrying(
            wait=wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE),
            before_sleep=self._note_failure,
            sleep=self._pause,
        )
        while not self._closed:
            retrying(self._next_round)

    def _next_round(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._sending or self._closed)
            if self._closed:
                return
            self._sending |= self._pending
            self._pending, self._sending_since = set(), time.monotonic()
            if self._must_list:
                self._remote, self._must_list = None, False
        self._sync()
        with self._changed:
            if self._cause:
                logger.info("the mirror %s works again", self.name)
            self._sending, self._lacking, self._cause = set(), 0, None
            self._changed.notify_all()

    def _note_failure(self, state: RetryCallState) -> None:
        with self._changed:
            self._remote, self._failed_at = None, time.monotonic()
            self._failing_since = self._failing_since if self._cause else self._failed_at
            self._cause = self._cause_of(state)
            if not self._closed:
                self._warn("cannot upload to %s: %s. Trying again", self._cause)

    def _pause(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed, seconds)

    def _cause_of(self, state: RetryCallState) -> str:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, Exception)
        return describe_error(error, self._url)

    def _sync(self) -> None:
        """The newest checkpoint comes after all that a resume from it needs, and before the others."""
        directory, remote = self._directory, self._claim()
        if self._sending == {self._status_file}:
            remote.put_file(self._status_file, self._status_file.name)
            return
        with self._scratch() as scratch:
            # Copied first and sent last, it never claims more than the mirror holds.
            status = _copy(self._status_file, scratch)
            with self._locked():
                missing = self._missing(remote)
                self._lacking = len(missing)
                step = max(store.committed(directory.checkpoints), default=-1)
                best = _best_up_to(step, list(self._local.values()))
                first = [_link(each, scratch) for each in missing if each is best or each.step == step]
            # The id goes again, since a rule that expires a bucket's old objects would take it first.
            for name in (MIRROR_ID, "config.toml", *_LOGS):
                if file := _copy(directory.path / name, scratch):
                    remote.put_file(file, name, private=_is_private(directory.path / name))
            for name, written in self._evals().items():
                is_whole = remote.files.get(name) == (directory.path / name).stat().st_size
                if not is_whole or self._sent.get(name) != written:
                    remote.put_file(
                        directory.path / name, name, private=_is_private(directory.path / "evals")
                    )
                    self._sent[name] = written
            for checkpoint in first:
                remote.put_checkpoint(checkpoint)
            remote.prune(self.keep)
            if directory.export in self._sending:
                remote.put_export(directory.export)
            if status:
                remote.put_file(status, status.name)
        seconds = time.monotonic() - self._sending_since
        self._slowest_round = max(self._slowest_round, seconds)
        if any(each.summary.resumable for each in first):
            self._slowest_checkpoint = self._slowest_round

        for checkpoint in reversed(missing):
            if not self._pending and not remote.has(checkpoint):
                with self._scratch() as scratch:
                    with self._locked():
                        if not checkpoint.path.exists():  # pruned meanwhile
                            continue
                        checkpoint = _link(checkpoint, scratch)
                    remote.put_checkpoint(checkpoint)
                remote.prune(self.keep)
        if undeleted := remote.undeleted:
            remote.undeleted = []
            self._warn(
                "the mirror %s would not delete %s, so it grows past checkpoint.keep. Give its credentials "
                "the right to delete",
                undeleted[0],
            )

    def _claim(self) -> RemoteRun:
        """The store, once it is known to be this run's and not ahead of it."""
        if self._remote and self._remote.read_id() == self._id:
            return self._remote
        remote = self._connect()
        self._check_owner(remote)
        step = max(store.committed(self._directory.checkpoints), default=-1)
        for each in remote.resumable():
            if each.step > step and each.path.name not in self._damaged:
                raise StorageError(f"it holds step {each.step}, which this run has yet to reach")
        if remote.id != self._id:
            remote.put_file(self._id_file, MIRROR_ID)
        if self._rewind_to is not None:
            remote.rewind(self._rewind_to, self._damaged)
        self._remote, self._rewind_to = remote, None
        return remote

    def _missing(self, remote: RemoteRun) -> list[Checkpoint]:
        """The local checkpoints that the mirror lacks and would keep, oldest first."""
        folders = store.all_committed(self._directory.checkpoints)
        known = {path: each for path, each in self._local.items() if path not in self._sending}
        known |= {each.path: each for each in store.readable(set(folders) - known.keys())}
        self._local = {path: known[path] for path in folders if path in known}
        both = remote.checkpoints | {path.name: each for path, each in self._local.items()}
        pruned = store.superfluous((each.summary for each in both.values()), self.keep)
        wanted = (each for each in self._local.values() if each.summary not in pruned)
        return [each for each in wanted if not remote.has(each) and each.has_all_files()]

    def _connect(self) -> RemoteRun:
        return RemoteRun(self._url, self._note_progress)

    def _check_owner(self, remote: RemoteRun) -> None:
        if remote.id:
            is_ours = remote.id in (self._id, self._replaced_id)
        else:  # one that has lost its id is known by a checkpoint
            folders = store.all_committed(self._directory.checkpoints)
            is_ours = remote.is_empty or any(map(remote.knows, store.readable(folders)))
        if not is_ours:
            otherwise = ", or resume that one in an empty run.dir" if remote.id else ""
            raise ConfigError(
                f"checkpoint.mirror {self.name} holds another run than {self._directory.path}. "
                f"Give this run a mirror of its own{otherwise}"
            )

    def _write_id(self) -> None:
        try:
            with replacing(self._id_file) as staged:
                staged.write_text(self._id)
        except OSError as error:
            raise StorageError.writing(self._id_file, error) from None

    def _evals(self) -> dict[str, int]:
        """When each evaluation's file was written."""
        files = {f"evals/{file.name}": file for file in self._directory.path.glob("evals/*")}
        return {name: files[name].stat().st_mtime_ns for name in sorted(filter(EVAL_FILE.fullmatch, files))}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Against a commit or a pruning. A save waits for it, so the block must not use the store."""
        self._directory.checkpoints.mkdir(exist_ok=True)
        with store.locked(self._directory.checkpoints, wait=True):
            yield

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        with TemporaryDirectory(
            prefix=_SCRATCH, dir=self._directory.path, ignore_cleanup_errors=True
        ) as name:
            yield Path(name)

    def _note_progress(self) -> None:
        if self._closed:  # the run directory may be another trainer's by now
            raise CancelledError
        self._progress_at = time.monotonic()

    def _warn(self, message: str, detail: object) -> None:
        if time.monotonic() - self._warned_at.get(message, -math.inf) > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[message] = time.monotonic()
            logger.warning(message, self.name, detail)


def _best_up_to(step: int, checkpoints: list[Checkpoint]) -> Checkpoint | None:
    best = store.best_of(each.summary for each in checkpoints if each.step <= step)
    return next((each for each in checkpoints if each.summary == best), None)


def _is_private(path: Path) -> bool:
    """Whether the run has closed this file or folder to other users, as it does for private data."""
    return not path.stat().st_mode & stat.S_IROTH


def _is_intact(folder: Path) -> bool:
    try:
        store.open_checkpoint(folder).verify()
    except CheckpointError:
        return False
    return True


def _copy(file: Path, folder: Path) -> Path | None:
    """A file that the run goes on writing, as it is now."""
    return Path(shutil.copyfile(file, folder / file.name)) if file.exists() else None


def _link(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Hard links, which outlast a pruning. Where there are none, a pruning may cost an attempt."""
    path = checkpoint.path
    with suppress(OSError):
        path = shutil.copytree(path, folder / path.name, copy_function=os.link)
    return store.open_checkpoint(path)
