"""checkpoint.mirror, as the trainer sees it: a thread that keeps a copy of the run in a store.

This module decides when to upload and how long to wait. mirror_upload.py says what is sent, and
mirror_restore.py brings a run back.
"""

import logging
import math
import shutil
import threading
import time
from pathlib import Path

from tenacity import RetryCallState, Retrying

from torchft.checkpoint import store
from torchft.checkpoint.mirror_access import SCRATCH_PREFIX, MirrorAccess
from torchft.checkpoint.mirror_restore import Restore
from torchft.checkpoint.mirror_upload import Uploader
from torchft.checkpoint.store import Checkpoint
from torchft.errors import StorageError
from torchft.run_dir import RunDirectory

logger = logging.getLogger(__name__)

_BEHIND_SECONDS = 5  # a round may take this long before checkpoints that queue up are warned of
_BYTES_PER_SECOND = 50e6  # assumed until the upload of a checkpoint has been timed


class Mirror:
    """A run's copy at `url`, which holds `keep` checkpoints. Only rank 0 has one.

    A run calls `fetch` and `install` at its start, `upload` after each save, and `flush` at its end. Uploads
    happen in rounds, in a thread, so no step waits for the store. A round that fails is tried again.
    `timeout` is the longest wait, in seconds, for a transfer that makes no progress.
    """

    def __init__(self, url: str, directory: RunDirectory, keep: int, timeout: float) -> None:
        self.keep = keep
        self._directory = directory
        self._access = MirrorAccess(url, directory, timeout)
        self._restore = Restore(self._access)
        self._uploader: Uploader | None = None  # made when the thread starts
        for leftover in directory.path.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)

        # The longest that a round has taken to make the mirror resumable, in seconds.
        self._slowest_round = 0.0
        self._slowest_checkpoint = 0.0  # 0 until a round has sent a checkpoint

        # The trainer and the thread share what follows, under this condition.
        self._changed = threading.Condition()
        self._pending: set[Path] = set()  # changed paths that wait for the next round
        self._sending: set[Path] = set()  # those of the round in progress, or of one that failed
        self._must_list = False  # whether the next round must look again at what the store holds
        self._cause: str | None = None  # why the last round failed, if it did
        self._sending_since = -math.inf
        self._failing_since = -math.inf
        self._failed_at = -math.inf

    def fetch(self, local: Checkpoint | None, *, has_saved: bool) -> Checkpoint | None:
        """Download what the disk lacks, without changing the run directory. See `Restore.fetch`."""
        return self._restore.fetch(local, has_saved=has_saved)

    def install(self) -> None:
        """Move what `fetch` has downloaded into the run directory."""
        self._restore.install()

    def upload(self, *folders: Path) -> None:
        """Ask for a round of uploads, without waiting. `folders` are changed checkpoints, or the export."""
        with self._changed:
            if self._uploader is None:
                self._start()
            self._pending.update(folders or [self._directory.path])
            behind = sum(folder.name.startswith("step-") for folder in self._pending | self._sending)
            if self._sending and behind > 1 and time.monotonic() - self._sending_since > _BEHIND_SECONDS:
                self._access.warn("the mirror %s is %d checkpoints behind, and may skip some", behind)
            self._changed.notify_all()

    def seconds_to_finish(self, checkpoint_bytes: int) -> float:
        """Estimate the wait for the checkpoints still to be sent, and for one more of this size."""
        with self._changed:
            in_this_round = len(self._uploader.missing) if self._uploader else 0
            queued = in_this_round + sum("step-" in folder.name for folder in self._pending)
        untimed = 2 * self._slowest_round + checkpoint_bytes / _BYTES_PER_SECOND
        seconds_each = self._slowest_checkpoint or untimed
        # One for the checkpoint to come, and half of one as a margin. No more than `keep` are ever sent.
        return seconds_each * (1.5 + min(queued, self.keep))

    def flush(self, *folders: Path) -> None:
        """Wait until the mirror holds all that the disk does, or raise. What it has lost is sent again."""
        with self._changed:
            self._must_list = True
            # A run that fails may not have announced its last checkpoint.
            last = store.all_committed(self._directory.checkpoints)[-1:]
            self.upload(self._directory.path, *last, *folders)
        logger.info("waiting for the upload to %s", self._access.name)
        self._wait_or_raise()

    def flush_status(self) -> None:
        """Send status.json alone, after a `flush`, and end the uploads."""
        self.upload(self._directory.status_file)
        self._wait_or_raise()
        self.abandon()

    def close(self) -> None:
        """Send what is left of a run that has failed, and end the uploads.

        A failure of the upload is only a warning, so that it does not hide the run's own error.
        """
        try:
            if self._uploader and not self._access.closed:
                self.flush()
        except StorageError as error:
            logger.warning("%s", error)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End the uploads without waiting for them, and delete any download that was not installed."""
        with self._changed:
            self._access.closed = True
            self._changed.notify_all()
        self._restore.discard()

    def _start(self) -> None:
        """Give the run directory its id, and start the thread that uploads."""
        self._access.write_id()
        self._uploader = Uploader(self._access)
        threading.Thread(target=self._work, args=[self._uploader], name="torchft-mirror", daemon=True).start()

    def _wait_or_raise(self) -> None:
        """Wait until everything is sent. If the store keeps failing, end the uploads and raise."""
        cause = self._wait()
        if cause:
            self.abandon()
            raise StorageError(
                f"the last upload to {self._access.name} FAILED: {cause}. "
                f"Keep {self._directory.path}: the same command uploads what is missing"
            )

    def _wait(self) -> str | None:
        """Wait until everything is sent, and return None. Or give up on the store, and return the cause."""
        access = self._access
        began = time.monotonic()
        with self._changed:
            while self._pending or self._sending:
                # Only failures and silence since this wait began count against the store.
                if self._cause and self._failed_at - max(began, self._failing_since) >= access.patience:
                    return self._cause
                if time.monotonic() - max(began, access.progress_at) > access.timeout:
                    return self._cause or "no answer"
                self._changed.wait(0.1)
        return None

    # The methods below run in the thread.

    def _work(self, uploader: Uploader) -> None:
        """Run rounds until the mirror is closed. A round that fails is tried again after a growing pause."""
        retrying = Retrying(wait=self._access.backoff, before_sleep=self._note_failure, sleep=self._pause)
        while not self._access.closed:
            retrying(self._next_round, uploader)

    def _next_round(self, uploader: Uploader) -> None:
        """Wait until there is something to send, and send it. Return at once if the mirror is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._sending or self._access.closed)
            if self._access.closed:
                return
            self._sending |= self._pending
            self._pending = set()
            self._sending_since = time.monotonic()
            if self._must_list or self._cause:
                uploader.disconnect()
                self._must_list = False
        if self._sending == {self._directory.status_file}:
            uploader.send_status()
        else:
            self._send_run(uploader)
        with self._changed:
            if self._cause:
                logger.info("the mirror %s works again", self._access.name)
            self._sending = set()
            self._cause = None
            self._changed.notify_all()

    def _send_run(self, uploader: Uploader) -> None:
        """Send and time what a resume needs. Older checkpoints follow, as long as nothing newer waits.

        This is one round of uploads to the mirror, the run's copy in a remote store.
        """
        sent = uploader.send_latest(self._sending, self.keep)
        self._slowest_round = max(self._slowest_round, time.monotonic() - self._sending_since)
        if any(checkpoint.summary.resumable for checkpoint in sent):
            self._slowest_checkpoint = self._slowest_round
        for checkpoint in reversed(uploader.missing):
            if not self._pending:
                uploader.send_older(checkpoint, self.keep)
        uploader.end_round()

    def _note_failure(self, attempt: RetryCallState) -> None:
        """Record when and why a round has failed, for `_wait`, and warn of it."""
        with self._changed:
            self._failed_at = time.monotonic()
            if not self._cause:
                self._failing_since = self._failed_at
            self._cause = self._access.describe_attempt(attempt)
            if not self._access.closed:
                self._access.warn("cannot upload to %s: %s. Trying again", self._cause)

    def _pause(self, seconds: float) -> None:
        """Sleep between two attempts, but wake if the mirror is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._access.closed, seconds)
