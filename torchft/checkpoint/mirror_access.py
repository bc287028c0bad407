"""What restoring from a mirror and uploading to it share: the connection, and whose mirror it is."""

import logging
import math
import secrets
import time
from concurrent.futures import CancelledError

from tenacity import RetryCallState, wait_exponential

from torchft.atomic_write import replacing
from torchft.checkpoint import store
from torchft.checkpoint.remote import RemoteRun, check_url
from torchft.errors import ConfigError, StorageError
from torchft.run_dir import MIRROR_ID, RunDirectory
from torchft.urls import describe_error, without_credentials

logger = logging.getLogger(__name__)

ROLLOUTS = "rollouts.jsonl"
# The files of a run that travel both ways. The config and the status only go up: a start writes them anew.
LOGS = ("metrics.jsonl", "events.jsonl", ROLLOUTS, "wandb_id", "mlflow_id")
# Begins the name of a temporary folder in the run directory.
SCRATCH_PREFIX = ".mirror-"

_PATIENCE_SECONDS = 60
_FIRST_PAUSE = 1
_LONGEST_PAUSE = 15
_SECONDS_BETWEEN_WARNINGS = 60


class MirrorAccess:
    """One run's way to its mirror at `url`.

    A run and its mirror belong together if both hold the same random id, in the file `mirror_id`.
    `timeout` is the longest wait, in seconds, for a transfer that makes no progress.
    """

    def __init__(self, url: str, directory: RunDirectory, timeout: float) -> None:
        check_url(url, directory.path)
        self._url = url
        self.name = without_credentials(url)
        self.directory = directory
        self.timeout = timeout
        # The seconds for which a failing store is tried again, where the run has to wait for it.
        self.patience = _PATIENCE_SECONDS
        self.backoff = wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)

        self.id_file = directory.path / MIRROR_ID
        stored_id = self.id_file.read_text().strip() if self.id_file.exists() else ""
        self.id = stored_id or secrets.token_hex(16)
        # A restore finds out these two, and the first upload acts on them.
        self.replaced_id: str | None = None  # of an earlier run in the mirror that never saved a checkpoint
        self.damaged: dict[str, str] = {}  # the mirror's damaged checkpoints by name, each with the reason

        self.closed = False
        self.progress_at = -math.inf  # the time.monotonic() of the store's last answer
        self._warned_at: dict[str, float] = {}

    def connect(self) -> RemoteRun:
        """Open a new connection, and list what the store holds."""
        return RemoteRun(self._url, self.note_progress)

    def check_owner(self, remote: RemoteRun) -> None:
        """Refuse a store that holds another run."""
        if remote.id:
            is_ours = remote.id in (self.id, self.replaced_id)
        else:  # a mirror that has lost its id is known by a checkpoint
            folders = store.all_committed(self.directory.checkpoints)
            is_ours = remote.is_empty or any(remote.knows(each) for each in store.readable(folders))
        if not is_ours:
            otherwise = ", or resume that one in an empty run.dir" if remote.id else ""
            raise ConfigError(
                f"checkpoint.mirror {self.name} holds another run than {self.directory.path}. "
                f"Give this run a mirror of its own{otherwise}"
            )

    def write_id(self) -> None:
        """Write the run's id into the run directory."""
        try:
            with replacing(self.id_file) as staged:
                staged.write_text(self.id)
        except OSError as error:
            raise StorageError.writing(self.id_file, error) from None

    def note_progress(self) -> None:
        """Record that the store has answered. Once the mirror is closed, end the transfer that calls this."""
        if self.closed:  # the run directory may be another trainer's by now
            raise CancelledError
        self.progress_at = time.monotonic()

    def describe(self, error: BaseException) -> str:
        """A store's error in one line, without credentials."""
        return describe_error(error, self._url)

    def describe_attempt(self, attempt: RetryCallState) -> str:
        """The error of an attempt that has just failed, as `describe` gives it."""
        error = attempt.outcome.exception() if attempt.outcome else None
        assert error is not None
        return self.describe(error)

    def warn(self, message: str, detail: object) -> None:
        """Log `message` with the mirror's name and `detail` filled in, but each message once a minute."""
        if time.monotonic() - self._warned_at.get(message, -math.inf) > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[message] = time.monotonic()
            logger.warning(message, self.name, detail)
