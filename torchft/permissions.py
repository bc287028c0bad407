"""Keeps copies of data no more readable than the data.

Data that every user of the machine can read is copied with the usual permissions. A copy of any other data
is for its owner alone: the copy may belong to another group than the data does.
"""

import stat
from contextlib import suppress
from pathlib import Path

OWNER_ONLY_FOLDER = 0o700
_OWNER_ONLY_FILE = 0o600
_READABLE = stat.S_IRGRP | stat.S_IROTH
_PASSABLE = stat.S_IXGRP | stat.S_IXOTH


def is_public(file: Path) -> bool:
    """Whether every user can read this file, and pass through the folders above it."""
    file = file.resolve()
    return _has_bits(file, _READABLE) and all(_has_bits(folder, _PASSABLE) for folder in file.parents)


def _has_bits(path: Path, bits: int) -> bool:
    return path.stat().st_mode & bits == bits


def make_private(path: Path) -> None:
    """Close a file or a folder to other users. A missing file is created so, to be filled afterwards."""
    if not path.exists():
        path.touch(_OWNER_ONLY_FILE)
    elif path.is_dir() or path.is_file():  # a pipe or a terminal is not a copy
        with suppress(PermissionError):  # some file systems have one mode for all their files
            path.chmod(path.stat().st_mode & stat.S_IRWXU)
