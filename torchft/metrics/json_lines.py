"""Records as lines of strict JSON, and the files to which a run appends them step by step."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from torchft.errors import DataError, StorageError, with_unicode_escapes

Record = dict[str, Any]


def as_json_line(record: Mapping[str, Any]) -> str:
    """Return a record as one line of JSON, with its newline. NaN and infinity, which JSON lacks, are null."""
    try:
        values = to_jsonable_python(record, inf_nan_mode="null", bytes_mode="base64", fallback=str)
    except ValueError as error:  # a key is not text, or values are nested hundreds deep
        raise DataError(f"a record cannot be written as JSON: {error}") from None
    return with_unicode_escapes(json.dumps(values, ensure_ascii=False)) + "\n"


def read_json_lines(path: Path) -> list[Record]:
    """Read the records of a `JsonLines` file, which may be missing, or end in a partly written line."""
    return [record for record, _ in _records_with_ends(path)]


def _records_with_ends(path: Path) -> Iterator[tuple[Record, int]]:
    """Yield each whole record of a file, with the offset at which its line ends, before the newline."""
    start = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            end = start + len(line.rstrip())
            start += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record, end


class JsonLines:
    """`JsonLines` appends records, which each have a "step", to a file in the order of their steps.

    Opening the file drops every line after the last record that `is_kept`.
    """

    def __init__(self, path: Path, is_kept: Callable[[Record], bool]) -> None:
        self.path = path
        with self._writing():
            kept_bytes = max((end for record, end in _records_with_ends(path) if is_kept(record)), default=0)
            path.touch()
            self._file = path.open("r+b")
            self._file.truncate(kept_bytes)
            self._file.seek(kept_bytes)
            if kept_bytes:
                self._file.write(b"\n")
            self._file.flush()
        self._newest: list[Record] = []  # the records of the newest step
        self._newest_start = 0  # the offset of their first line

    def append(self, record: Record) -> None:
        """Write a record, and remember where its step's lines begin, so that they can be rewritten."""
        if not self._newest or self._newest[0]["step"] != record["step"]:
            self._newest = []
            self._newest_start = self._file.tell()
        self._newest.append(record)
        self._write([record])

    def rewrite_newest(self) -> None:
        """Write the newest step's records again in their place, after a caller has added to one of them."""
        with self._writing():
            self._file.seek(self._newest_start)
            self._write(self._newest)
            self._file.truncate()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._writing():
            self._file.close()

    def _write(self, records: list[Record]) -> None:
        with self._writing():
            self._file.write("".join(map(as_json_line, records)).encode())
            self._file.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn an OSError into a `StorageError` that names the file."""
        try:
            yield
        except OSError as error:
            raise StorageError.writing(self.path, error) from error
