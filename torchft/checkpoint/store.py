"""A directory of checkpoints: finding and verifying them, then committing and pruning them."""

import errno
import hashlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torchft.atomic_write import staged_path
from torchft.checkpoint.manifest import (
    MANIFEST,
    FileEntry,
    Manifest,
    damage_error,
    decode,
    read_error,
    read_manifest,
)
from torchft.errors import CheckpointError
from torchft.file_lock import file_lock

logger = logging.getLogger(__name__)

# A checkpoint's folder is named like step-000100. A prefix before that name says that the folder is:
WEIGHTS = "weights-"  # kept for its score alone, and never resumed from
_WRITING = ".writing-"  # not yet committed
REPLACED = ".replaced-"  # giving way to a new save of its step
_REMOVING = ".removing-"  # being deleted
DAMAGED = "damaged-"  # set aside by a resume
_KEPT = "kept-"  # what a user had put into a checkpoint that was replaced

FOLDER_NAME = re.compile(f"(?:{WEIGHTS})?step-[0-9]+")
_HASHING_THREADS = 8

# This file marks a folder that is no checkpoint any more, and stays for the user's files in it.
_PRUNED = ".pruned"


@dataclass(frozen=True)
class Checkpoint:
    """A `Checkpoint` is a committed checkpoint on disk.

    Its manifest is already verified, and `verify` checks the other files.
    """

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
        """The names of the saved parts, such as "model" and "optimizer"."""
        return tuple(self.manifest.parts)

    @property
    def metadata(self) -> dict[str, Any]:
        """What the save was given as `metadata`."""
        return decode(self.manifest.metadata)

    @property
    def summary(self) -> "Summary":
        metadata = self.manifest.metadata
        return Summary(
            self.path.name, self.step, self.score, metadata.get("eval_data"), metadata.get("best_metric")
        )

    def verify(self, rank: int = 0, ranks: int = 1, *, files: Iterable[str] | None = None) -> None:
        """Check the size and hash of every file, or of those named, and raise if one is damaged.

        With `rank` and `ranks`, only that rank's share of the files is checked.
        """
        entries = self.manifest.files
        largest_first = sorted(
            entries if files is None else files, key=lambda name: (-entries[name].size, name)
        )
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            # Reading the results is what raises a thread's error.
            list(threads.map(self._verify_file, largest_first[rank::ranks]))

    def has_all_files(self) -> bool:
        """Whether each file is there at its full size, which is much quicker to tell than `verify`."""
        try:
            return all((self.path / name).stat().st_size == x.size for name, x in self.manifest.files.items())
        except FileNotFoundError:
            return False

    def _verify_file(self, name: str) -> None:
        """Raise unless the file `name` has the size and hash that the manifest gives."""
        path = self.path / name
        expected = self.manifest.files[name]
        try:
            size = path.stat().st_size
            if size != expected.size:
                raise damage_error(path, f"has {size} bytes, not {expected.size}")
            if describe_file(path) != expected:
                raise damage_error(path, "does not match its hash")
        except OSError as error:
            raise read_error(path, error) from error


class Summary(NamedTuple):
    """What pruning needs to know of a checkpoint."""

    name: str
    step: int
    score: float | None
    eval_data: Any  # identifies the held-out data that the score was measured on
    best_metric: Any  # the metric that the score is of

    @property
    def resumable(self) -> bool:
        return WEIGHTS not in self.name

    @property
    def scored_on(self) -> tuple[Any, Any]:
        """What two checkpoints must agree on for their scores to be compared."""
        return self.eval_data, self.best_metric


def describe_file(path: Path) -> FileEntry:
    """Measure and hash a file, for its entry in a manifest."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return FileEntry(size=file.tell(), sha256=digest.hexdigest())


def open_checkpoint(path: Path) -> Checkpoint:
    """Open the checkpoint in the folder `path`. Only its manifest is verified."""
    return Checkpoint(path, read_manifest(path))


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def committed(directory: Path, prefix: str = "") -> dict[int, Path]:
    """The folder of each checkpoint that can be resumed from, by step and oldest first.

    With the prefix WEIGHTS, it gives those that are kept for their score alone.
    """
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(f"cannot look for checkpoints in {directory}: {error.strerror}") from error
    # A replaced folder sorts first, so it is used only if the save that replaced it was killed.
    pattern = re.compile(f"(?:{re.escape(REPLACED)})?{prefix}step-([0-9]+)")
    matches = {name: pattern.fullmatch(name) for name in names if not _is_pruned(directory / name)}
    folders = {int(match[1]): directory / name for name, match in matches.items() if match}
    return dict(sorted(folders.items()))


def _is_pruned(folder: Path) -> bool:
    """Whether `folder` was once a checkpoint, and now stays only for the user's files in it."""
    return os.path.exists(folder / _PRUNED)


def all_committed(directory: Path) -> list[Path]:
    """The folders of all checkpoints, whether they can be resumed from or not, oldest first."""
    both = [*committed(directory, WEIGHTS).items(), *committed(directory).items()]
    return [folder for _, folder in sorted(both, key=lambda item: item[0])]


def quarantined(directory: Path) -> list[Path]:
    """The folders of the checkpoints that a resume found damaged and set aside."""
    return sorted(directory.glob(f"{DAMAGED}step-*"))


def readable(folders: Iterable[Path]) -> list[Checkpoint]:
    """Open the checkpoints whose manifests can be read, with a warning for each of the others."""
    checkpoints = []
    for folder in folders:
        try:
            checkpoints.append(open_checkpoint(folder))
        except CheckpointError as error:
            logger.warning("%s", error)
    return checkpoints


def best_of(checkpoints: Iterable[Summary]) -> Summary | None:
    """The checkpoint with the lowest score, or None if none has a score. A tie goes to the newest.

    A run may change its held-out data or its metric, so only scores that were measured as the newest
    evaluation was are compared.
    """
    newest_first = sorted(checkpoints, key=lambda each: (each.step, each.resumable), reverse=True)
    scored = [each for each in newest_first if each.score is not None]
    current = next((each.scored_on for each in newest_first if each.eval_data), None)
    if current is not None:
        scored = [each for each in scored if each.scored_on == current]
    return min(scored, key=lambda each: each.score or 0.0, default=None)


def best_up_to(step: int, checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """The checkpoint that `best_of` chooses among those of `step` and earlier steps."""
    best = best_of(each.summary for each in checkpoints if each.step <= step)
    return next((each for each in checkpoints if each.summary == best), None)


def superfluous(checkpoints: Iterable[Summary], keep: int) -> list[Summary]:
    """The checkpoints to delete: all but the best, and the `keep` newest that can be resumed from."""
    ordered = sorted(checkpoints, key=lambda each: each.step)
    newest = [each for each in ordered if each.resumable][-keep:]
    best = [best_of(ordered)]
    if newest:
        # A resume drops what came after the newest, and then needs the best up to there.
        best.append(best_of(each for each in ordered if each.step <= newest[-1].step))
    kept = {each.name for each in [*newest, *best] if each}
    return [each for each in ordered if each.name not in kept]


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a single checkpoint, even if its manifest is missing."""
    return (path / MANIFEST).exists() or any(path.glob("*.distcp"))


def checkpoints_folder(path: Path) -> Path:
    """The folder that holds the checkpoints, given a run directory or that folder itself."""
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}. Name a run's folder or one of its checkpoints")
    return path / "checkpoints" if (path / "checkpoints").is_dir() else path


def find_checkpoint(path: str | os.PathLike[str], *, best: bool = False) -> Checkpoint:
    """The checkpoint at `path`, or the newest or the best of a run. Only its manifest is verified."""
    path = Path(path).expanduser()
    directory = checkpoints_folder(path)
    folders = all_committed(directory) if best else list(committed(directory).values())
    if not folders and is_checkpoint(path):
        if best:
            raise CheckpointError(f"{path} is one checkpoint. Name its run's folder to choose the best")
        return open_checkpoint(path)
    if not folders:
        raise CheckpointError(f"{path} holds no checkpoint. Name a run that has saved one")
    if not best:
        return open_checkpoint(folders[-1])
    chosen = best_of(each.summary for each in readable(folders))
    if chosen is None:
        raise CheckpointError(
            f"no checkpoint of {path} has an evaluation on its current held-out data, so none is the "
            "best. Use the newest, or train with evaluation data"
        )
    return open_checkpoint(directory / chosen.name)


# The functions above only read, so they are safe on a live run. Those below change the directory. One rank
# calls them, and it may be killed at any point.


@contextmanager
def locked(directory: Path, *, wait: bool) -> Iterator[bool]:
    """Lock the directory against other managers. Without `wait`, yields False if it is already locked."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with file_lock(descriptor, wait=wait) as state:
            yield state != "busy"
    finally:
        os.close(descriptor)


def staging_folder(directory: Path, step: int) -> Path:
    """Where a step is written before it is committed."""
    return directory / f"{_WRITING}{step_name(step)}"


@contextmanager
def staging(directory: Path, step: int) -> Iterator[None]:
    """Create the step's staging folder, and delete it afterwards unless the block has committed it."""
    directory.mkdir(parents=True, exist_ok=True)
    with locked(directory, wait=True):
        clear_leftovers(directory)
        staging_folder(directory, step).mkdir()
        try:
            yield
        finally:
            shutil.rmtree(staging_folder(directory, step), ignore_errors=True)


def commit(directory: Path, step: int, prefix: str = "") -> Path:
    """Rename the step's staging folder, whose files are all synced, and return the checkpoint's folder.

    An earlier checkpoint of that name is moved away first and deleted last, so that a kill at any point
    leaves one of the two.
    """
    staged = staging_folder(directory, step)
    final = directory / (prefix + step_name(step))
    _sync_folder(staged)
    if final.exists():
        final.rename(directory / f"{REPLACED}{final.name}")
    staged.rename(final)
    _sync_folder(directory)
    clear_leftovers(directory)
    return final


def prune(saved: Checkpoint, keep: int, known: dict[str, Summary]) -> None:
    """Delete the superfluous checkpoints of steps up to that of `saved`, which has just been committed.

    `known` has the summary of each checkpoint by name. It is brought up to date here, and the caller keeps it
    between calls so that no manifest is read twice.
    """
    directory = saved.path.parent
    names = {name for name in os.listdir(directory) if not _is_pruned(directory / name)}
    known[saved.path.name] = saved.summary
    for name in known.keys() - names:
        del known[name]
    new = (directory / name for name in sorted(names - known.keys()) if FOLDER_NAME.fullmatch(name))
    known |= {each.path.name: each.summary for each in readable(new)}
    if later := [each for each in known.values() if each.resumable and each.step > saved.step]:
        logger.warning(
            "%s is later than step %d, just saved: a resume will use it",
            directory / max(later).name,
            saved.step,
        )
    for each in superfluous((each for each in known.values() if each.step <= saved.step), keep):
        remove(directory / each.name)


def clear_leftovers(directory: Path) -> None:
    """Finish or undo what a killed save or pruning left."""
    for folder in list(directory.glob(".*step-*")):
        if folder.name.startswith((_REMOVING, _WRITING)):
            _delete(folder)
    for folder in list(directory.glob(f"{REPLACED}*step-*")):
        final = directory / folder.name.removeprefix(REPLACED)
        if final.exists():
            remove(folder)
        else:  # the save that was to replace it never got its name
            folder.rename(final)
    # A folder that is marked as pruned, and still has its manifest, was only half emptied.
    for marker in directory.glob(f"*step-*/{_PRUNED}"):
        if marker.with_name(MANIFEST).exists():
            remove(marker.parent)


def quarantine(folder: Path) -> Path:
    """Rename a damaged checkpoint, so that resuming ignores it but it can still be inspected."""
    return _set_aside(folder, DAMAGED + folder.name)


def _set_aside(folder: Path, name: str) -> Path:
    """Rename `folder` to `name`, or to name-2, name-3 and so on if that is taken. Return the new path."""
    target = folder.with_name(name)
    numbers = itertools.count(2)
    while target.exists():
        target = folder.with_name(f"{name}-{next(numbers)}")
    return folder.rename(target)


def remove(folder: Path) -> None:
    """Delete a checkpoint, except for the files that a user has added to it or changed.

    The folder is renamed or marked first, so that a half-deleted one is never taken for a checkpoint.
    """
    name = folder.name.removeprefix(REPLACED)
    try:
        own = _unchanged_files(folder)
        if folder.is_symlink() or set(os.listdir(folder)) <= {*own, _PRUNED}:
            _delete(folder.rename(folder.with_name(_REMOVING + name)))
            return
        if name != folder.name:  # the new checkpoint has its name
            folder = _set_aside(folder, _KEPT + name)
        (folder / _PRUNED).touch()
        for file in own:
            (folder / file).unlink(missing_ok=True)
        logger.info("%s stays, for the files in it that torchft did not write", folder)
    except OSError as error:
        logger.warning("could not remove %s: %s", folder, error.strerror)


def _unchanged_files(folder: Path) -> list[str]:
    """The names of the files that a save wrote into `folder`, and that are still as it wrote them.

    The manifest comes last, so that a deletion in this order can be finished after a kill.
    """
    try:
        entries = read_manifest(folder).files
    except CheckpointError:
        return []
    saved_at = (folder / MANIFEST).stat().st_mtime_ns
    unchanged = []
    for name, entry in entries.items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != entry.size:
            continue
        # The manifest was written last, so only a newer file is worth hashing.
        if file.stat().st_mtime_ns <= saved_at or describe_file(file) == entry:
            unchanged.append(name)
    return [*unchanged, staged_path(folder / MANIFEST).name, MANIFEST]


def _delete(folder: Path) -> None:
    """Delete a folder with all that it holds, or only the link if it is a symbolic link."""
    if folder.is_symlink():
        folder.unlink()
        return
    # On NFS a folder stays while a reader has one of its files open. The next save tries again.
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        logger.warning("could not delete all of %s", folder)


def _sync_folder(folder: Path) -> None:
    """Flush the folder's entries to the disk, so that new names and renames survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
