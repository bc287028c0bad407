"""Putting an export in place, so that a half-written one never loads and a user's own files stay."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchft.errors import StorageError, UserError
from torchft.formats.json_files import read_json, write_json

# Lists what an export wrote, which is all that a later one may remove.
_RECEIPT = ".torchft-export.json"
_PARTIAL = ".torchft-partial"
# A folder does not load without one of these, so they are the first to go and the last to come.
_ENTRY_FILES = ("config.json", "adapter_config.json")


def check_destination(folder: Path, *, replace: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file: give a new or empty folder")
    if not replace and any(file.name != _PARTIAL for file in folder.iterdir()):
        raise UserError(f"{folder} is not empty: give a new folder, or --replace to replace an export in it")
    _refuse_overwriting(folder, set(_ENTRY_FILES))


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files become `folder`'s if the block succeeds."""
    # An existing folder may be a mount point or a shell's working directory, so it is never renamed.
    exists = folder.exists()
    partial = folder / _PARTIAL if exists else folder.with_name(f".{folder.name}{_PARTIAL}")
    try:
        shutil.rmtree(partial, ignore_errors=True)  # left by an export that was killed
        partial.mkdir(parents=True)
        yield partial
        names = {file.name for file in partial.iterdir()}
        write_json(partial / _RECEIPT, {"files": sorted(names)})
        for file in partial.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if exists:
            _move_in(partial, folder, names)
        else:
            partial.rename(folder)
    except OSError as error:
        raise StorageError.writing(folder, error) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_in(partial: Path, folder: Path, names: set[str]) -> None:
    _refuse_overwriting(folder, names)
    for name in sorted(_exported(folder), key=lambda name: name not in _ENTRY_FILES):
        (folder / name).unlink()
    for name in [_RECEIPT, *sorted(names, key=lambda name: name in _ENTRY_FILES)]:
        (partial / name).replace(folder / name)


def _exported(folder: Path) -> set[str]:
    listed = read_json(folder / _RECEIPT).get("files", []) if (folder / _RECEIPT).exists() else []
    return {file.name for file in folder.iterdir() if file.name in listed}


def _refuse_overwriting(folder: Path, names: set[str]) -> None:
    if theirs := sorted(name for name in names - _exported(folder) if (folder / name).exists()):
        raise UserError(
            f"{folder} holds {', '.join(theirs)}, which no export wrote. "
            "Move that away, or export to another folder"
        )
