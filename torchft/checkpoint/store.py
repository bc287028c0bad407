"""Finds and verifies committed checkpoints. Nothing here writes, so it is safe on a live run."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchft.checkpoint.manifest import (
    MANIFEST,
    FileEntry,
    Manifest,
    damage,
    read_error,
    read_manifest,
)
from torchft.checkpoint.values import decode
from torchft.errors import CheckpointError

logger = logging.getLogger(__name__)

# What stands before a checkpoint's name while another save of its step moves in, and once it is set aside.
REPLACED = ".replaced-"
DAMAGED = "damaged-"

_STEP_NAME = re.compile(r"step-([0-9]+)")
_HASHING_THREADS = 8


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. Its manifest is verified; its other files are once `verify` has passed."""

    path: Path
    manifest: Manifest = field(repr=False)

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def score(self) -> float | None:
        return self.manifest.score

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.manifest.parts)

    @property
    def metadata(self) -> dict[str, Any]:
        return decode(self.manifest.metadata)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check the size and hash of every file, or of one rank's share of them."""
        files = self.manifest.files
        largest_first = sorted(files, key=lambda name: -files[name].size)
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            list(threads.map(self._verify_file, largest_first[rank::ranks]))

    def _verify_file(self, name: str) -> None:
        path, expected = self.path / name, self.manifest.files[name]
        try:
            if (size := path.stat().st_size) != expected.size:
                raise damage(path, f"has {size} bytes, not {expected.size}")
            if describe_file(path) != expected:
                raise damage(path, "does not match its hash")
        except OSError as error:
            raise read_error(path, error) from error


def describe_file(path: Path) -> FileEntry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return FileEntry(size=file.tell(), sha256=digest.hexdigest())


def open_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint(path, read_manifest(path))


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def committed(directory: Path) -> dict[int, Path]:
    """The folder of each saved step, oldest first."""
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(f"cannot look for checkpoints in {directory}: {error.strerror}") from error
    # A replaced folder sorts first, and so counts only if a kill kept its successor from arriving.
    matches = {name: _STEP_NAME.fullmatch(name.removeprefix(REPLACED)) for name in names}
    folders = {int(match[1]): directory / name for name, match in matches.items() if match}
    return dict(sorted(folders.items()))


def set_aside(directory: Path) -> list[Path]:
    """The checkpoints that a resume found damaged."""
    return sorted(directory.glob(f"{DAMAGED}step-*"))


def readable(folders: Iterable[Path]) -> list[Checkpoint]:
    """Those whose manifests can be read, with a warning for each of the others."""
    checkpoints = []
    for folder in folders:
        try:
            checkpoints.append(open_checkpoint(folder))
        except CheckpointError as error:
            logger.warning("%s", error)
    return checkpoints


def best_of(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    """The one with the lowest score, and of equals the newest."""
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.score is not None]
    return min(scored, key=lambda checkpoint: (checkpoint.score, -checkpoint.step), default=None)


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is one checkpoint, be it one that has lost its manifest."""
    return (path / MANIFEST).exists() or any(path.glob("*.distcp"))


def checkpoints_folder(path: Path) -> Path:
    """Where the checkpoints are, given a run's folder or that folder itself."""
    if not path.is_dir():
        fault = "is not a folder" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {fault}. Name a run's folder or one of its checkpoints")
    return path / "checkpoints" if (path / "checkpoints").is_dir() else path


def find_checkpoint(path: str | os.PathLike[str], *, best: bool = False) -> Checkpoint:
    """The checkpoint at `path`, or the newest or the best of a run. Only its manifest is verified."""
    path = Path(path).expanduser()
    directory = checkpoints_folder(path)
    folders = list(committed(directory).values())
    if not folders and is_checkpoint(path):
        if best:
            raise CheckpointError(f"{path} is one checkpoint. Name its run's folder to choose the best")
        return open_checkpoint(path)
    if not folders:
        raise CheckpointError(f"{path} holds no checkpoint. Name a run that has saved one")
    if not best:
        return open_checkpoint(folders[-1])
    if (chosen := best_of(readable(folders))) is None:
        raise CheckpointError(
            f"no checkpoint of {path} has an evaluation loss, so none is the best. Use the newest, "
            "or train with evaluation data"
        )
    return chosen
