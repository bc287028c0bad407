"""Keeps the replies that `torchft generate --to` has so far, from which the same command can go on."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from torchft.data.replies_file import RepliesFile
from torchft.errors import StorageError, UserError
from torchft.file_lock import file_lock
from torchft.metrics.json_lines import as_json_line
from torchft.metrics.replies import Reply

_HEADER = b'{"torchft": "the replies so far of torchft generate, which the same command goes on from"}\n'


class ReplyJournal:
    """A file with a line of JSON for each finished reply, which is looked up by a key.

    The key is a hash of all that decides the reply. So one to another prompt, or from another model or with
    other options, is never taken for it. `lines` is the file at `path`, open to read and append.
    """

    def __init__(self, path: Path, lines: IO[bytes]) -> None:
        self.path = path
        self._lines = lines
        self._offsets: dict[int, int] = {}  # by key. The texts stay on the disk
        lines.seek(0)
        if (header := lines.read(len(_HEADER))) not in (b"", _HEADER):
            raise UserError(f"{path} is where replies are kept, but torchft did not write it: move it away")
        if not header:
            self._append(_HEADER)
        end = len(_HEADER)
        for line in lines:
            if not line.endswith(b"\n"):  # a kill has cut it short
                lines.truncate(end)
                break
            with suppress(ValueError, LookupError, TypeError):  # a damaged reply is made again
                self._offsets[json.loads(line)["key"]] = end
            end += len(line)

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, key: int) -> bool:
        return key in self._offsets

    def __getitem__(self, key: int) -> Reply:
        """Read the reply that was added under `key` from the file."""
        self._lines.seek(self._offsets[key])
        line = json.loads(self._lines.readline())
        return Reply(line["reply"], line["finish_reason"])

    def add(self, key: int, reply: Reply) -> None:
        """Append a finished reply to the file, under its key."""
        line = as_json_line({"key": key, "reply": reply, "finish_reason": reply.finish_reason})
        self._offsets[key] = self._append(line.encode())

    def _append(self, line: bytes) -> int:
        """Write a line where a kill cannot lose it, and return its offset."""
        try:
            offset = self._lines.seek(0, 2)
            self._lines.write(line)
            self._lines.flush()
        except OSError as error:
            raise StorageError.writing(self.path, error) from None
        return offset


@contextmanager
def open_journal(output: RepliesFile) -> Iterator[ReplyJournal]:
    """Open and lock the journal beside `output`. It is kept only if the block fails and it has replies."""
    path = Path(f"{output.path.resolve()}.partial")
    with ExitStack() as stack:
        try:
            lines = stack.enter_context(open(path, "a+b", opener=output.create))
        except OSError as error:
            raise StorageError.writing(path, error) from None
        if stack.enter_context(file_lock(lines.fileno(), wait=False)) == "busy":
            raise UserError(f"another command is writing {output.path}: wait for it, or name another file")
        journal = ReplyJournal(path, lines)
        is_done = False
        try:
            yield journal
            is_done = True
        finally:
            if is_done or len(journal) == 0:
                path.unlink(missing_ok=True)
