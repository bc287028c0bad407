"""metrics.jsonl and events.jsonl: append-only files that a resume cuts back to its checkpoint."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchft.errors import StorageError

METRICS_FILE = "metrics.jsonl"
EVENTS_FILE = "events.jsonl"

Record = dict[str, Any]


def read_journal(path: Path) -> list[Record]:
    """The records of a file that may be missing, or be in the middle of a line."""
    return [record for record, _ in _records(path)]


def _records(path: Path) -> Iterator[tuple[Record, int]]:
    """Each whole record, and the offset at which it ends, short of its newline."""
    start = 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        end, start = start + len(line.rstrip()), start + len(line)
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record, end


class Journal:
    """A file of JSON lines in step order, opened to go on after `step`. Step 0 empties it."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        with self._writing():
            kept = max((end for record, end in _records(path) if step and record["step"] <= step), default=0)
            self._file = path.open("ab")
            self._file.truncate(kept)
            if kept:
                self._file.write(b"\n")
                self._file.flush()

    def append(self, record: Record) -> None:
        # JSON has no NaN or Infinity, and strict readers refuse Python's spelling of them.
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        with self._writing():
            self._file.write(json.dumps(finite).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._writing():
            self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError.writing(self.path, error) from error
