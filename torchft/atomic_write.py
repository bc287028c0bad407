"""Writing a file so that a reader, or a kill, finds either the old content or all of the new."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def staged_path(file: Path) -> Path:
    """The hidden name beside `file` under which its new content is written."""
    return file.with_name(f".{file.name}.new")


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a path to write to, and rename it to `file` if the block succeeds. Otherwise delete it.

    Nothing is synced to the disk. A block whose file must survive a power cut calls fsync itself.
    """
    staged = staged_path(file)
    try:
        yield staged
        staged.replace(file)
    finally:
        with suppress(OSError):  # which would hide the block's own error
            staged.unlink()
