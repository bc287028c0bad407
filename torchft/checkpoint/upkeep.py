"""Every change to a directory of checkpoints. One rank makes them, and a kill may fall anywhere."""

import errno
import fcntl
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchft.checkpoint.store import DAMAGED, REPLACED, best_of, committed, readable, step_name

logger = logging.getLogger(__name__)

_WRITING = ".writing-"
_REMOVING = ".removing-"


@contextmanager
def locked(directory: Path, *, wait: bool) -> Iterator[bool]:
    """Keep other managers from changing the directory. Yields False if one is, and `wait` is not set."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        busy = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            # Any other error means a file system without locks, where saving must still work.
            busy = isinstance(error, BlockingIOError)
        yield not busy
    finally:
        # Closing is not enough if a data loader has forked meanwhile.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def draft_folder(directory: Path, step: int) -> Path:
    """Where a step is written before it counts."""
    return directory / f"{_WRITING}{step_name(step)}"


@contextmanager
def drafting(directory: Path, step: int) -> Iterator[None]:
    """Make the step's draft folder, and take it away again unless the block commits it."""
    directory.mkdir(parents=True, exist_ok=True)
    with locked(directory, wait=True):
        clear_leftovers(directory)
        draft_folder(directory, step).mkdir()
        try:
            yield
        finally:
            shutil.rmtree(draft_folder(directory, step), ignore_errors=True)


def commit(directory: Path, step: int) -> Path:
    """Turn the step's draft, whose files are all synced, into a checkpoint."""
    draft, final = draft_folder(directory, step), directory / step_name(step)
    _sync_folder(draft)
    if final.exists():
        final.rename(directory / f"{REPLACED}{final.name}")
    draft.rename(final)
    _sync_folder(directory)
    clear_leftovers(directory)
    return final


def prune(directory: Path, step: int, keep: int) -> None:
    """Keep the `keep` newest up to `step`, which is known to be good, and the best."""
    folders = committed(directory)
    if (newest := max(folders)) > step:
        logger.warning("%s is later than step %d, just saved: a resume will use it", folders[newest], step)
    checkpoints = readable(folder for saved, folder in folders.items() if saved <= step)
    best = best_of(checkpoints)
    for checkpoint in checkpoints[:-keep]:
        if checkpoint is not best:
            _remove(checkpoint.path)


def clear_leftovers(directory: Path) -> None:
    """Finish or undo what a killed save or pruning left."""
    for prefix in (_REMOVING, _WRITING):
        for folder in directory.glob(f"{prefix}step-*"):
            _delete(folder)
    for folder in directory.glob(f"{REPLACED}step-*"):
        final = directory / folder.name.removeprefix(REPLACED)
        if final.exists():
            _remove(folder)
        else:
            folder.rename(final)


def put_aside(folder: Path) -> Path:
    """Rename a damaged checkpoint, so that it no longer counts but can still be looked at."""
    names = (f"{DAMAGED}{folder.name}" + (f"-{count}" if count > 1 else "") for count in itertools.count(1))
    return folder.rename(next(path for path in map(folder.with_name, names) if not path.exists()))


def _remove(folder: Path) -> None:
    """Rename first, so that a half-deleted folder is never taken for a checkpoint."""
    try:
        _delete(folder.rename(folder.with_name(_REMOVING + folder.name.removeprefix(REPLACED))))
    except OSError as error:
        logger.warning("could not remove %s: %s", folder, error.strerror)


def _delete(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
        return
    # On NFS a folder stays while a reader has one of its files open. The next save tries again.
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        logger.warning("could not delete all of %s", folder)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
