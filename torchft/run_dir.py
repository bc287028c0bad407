"""A run's folder: its lock, its status and its config."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from torchft.atomic_write import replacing
from torchft.config import Config
from torchft.errors import ConfigError, StorageError
from torchft.file_lock import file_lock
from torchft.permissions import OWNER_ONLY_FOLDER, make_private

logger = logging.getLogger(__name__)

MIRROR_ID = "mirror_id"
# In an export: the files that it wrote, their hashes, and the run's step.
EXPORT_RECORD = ".torchft-export.json"
OWN_NAMES = ("config.toml", "metrics.jsonl", "events.jsonl", "rollouts.jsonl", "status.json", "export")

State = Literal["running", "finished", "stopped", "failed"]


class RunDirectory:
    """Only rank 0 locks it and writes to it through this class."""

    def __init__(self, path: str) -> None:
        if "://" in path:  # it would become a local folder, with any password in its name
            raise ConfigError(
                f"run.dir {path} is a URL: give a local folder, and the URL in checkpoint.mirror"
            )
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "export"
        self.status_file = self.path / "status.json"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder. The OS releases the lock when the process ends, even if it is killed."""
        if not self._is_run():
            for name in OWN_NAMES:
                if (self.path / name).exists():
                    raise ConfigError(
                        f"run.dir {self.path} is not a run, and its {name} would be overwritten. "
                        "Choose another run.dir."
                    )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise ConfigError(f"cannot write to run.dir {self.path}: {error.strerror}") from None
        with lock, file_lock(lock.fileno(), wait=False) as state:
            if state == "busy":
                raise ConfigError(
                    f"another trainer is running in {self.path}. Stop it (in a program or "
                    "a notebook, call its close()), or choose another run.dir."
                )
            if state == "unsupported":
                logger.warning(
                    "%s cannot be locked, so take care that no other trainer runs in it", self.path
                )
            yield

    def status(self) -> dict[str, Any]:
        """Empty if the file is missing, another program's, or emptied by a power cut."""
        try:
            status = json.loads(self.status_file.read_text())
        except (OSError, ValueError):
            return {}
        return (
            status if isinstance(status, dict) and status.keys() >= {"state", "step", "total_steps"} else {}
        )

    def exported_step(self) -> int | None:
        """The step at which the run ended when it wrote export/. The first release did not record it."""
        try:
            return json.loads((self.export / EXPORT_RECORD).read_text()).get("step")
        except (OSError, ValueError):
            return None

    def replies_file(self, step: int) -> Path:
        return self.path / "evals" / f"step-{step:06d}.jsonl"

    def keep_data_private(self, config: Config) -> None:
        """Close to other users whatever will quote the run's records: evals/ and rollouts.jsonl."""
        evals = self.path / "evals"
        try:
            if config.eval.metrics or config.needs.sampling:
                evals.mkdir(OWNER_ONLY_FOLDER, exist_ok=True)
            if evals.exists():
                make_private(evals)
            if config.needs.sampling:
                make_private(self.path / "rollouts.jsonl")
        except OSError as error:
            raise StorageError.writing(self.path, error) from None

    def drop_replies(self, first_step: int) -> None:
        """Those of the evaluations that will be taken again, or never."""
        for file in self.path.glob("evals/step-*.jsonl"):
            if (step := file.stem.removeprefix("step-")).isdecimal() and int(step) >= first_step:
                file.unlink()

    def _is_run(self) -> bool:
        """By what only torchft writes: other trainers use the same names."""
        emptied = (
            self.status_file.is_file()
            and not self.status_file.stat().st_size
            and (self.path / ".lock").exists()
        )
        saved = any(
            file.with_name("manifest.json").exists() for file in self.checkpoints.glob("*/tensors.json")
        )
        return bool(self.status()) or emptied or saved or (self.path / MIRROR_ID).exists()

    def write_status(self, state: State, step: int, total_steps: int, checkpoint: int | None) -> None:
        status = {"state": state, "step": step, "total_steps": total_steps, "checkpoint": checkpoint}
        self._replace(self.status_file, json.dumps(status) + "\n")

    def write_config(self, config: Config) -> None:
        self._replace(self.path / "config.toml", config.to_toml())

    def _replace(self, path: Path, text: str) -> None:
        try:
            # No fsync: it would wait behind a background save at every step.
            with replacing(path) as staged:
                staged.write_text(text, encoding="utf-8")
        except OSError as error:
            raise StorageError.writing(path, error) from None
