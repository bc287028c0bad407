"""Replies, and records with their replies as lines of JSON."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from torchft.errors import StorageError

FinishReason = Literal["stop", "length"]  # as in OpenAI's API

# JSON leaves these as they are, but a terminal obeys them, or a reader ends the line there.
_ESCAPES = {code: f"\\u{code:04x}" for code in [*range(0x7F, 0xA0), 0x2028, 0x2029, *range(0xD800, 0xE000)]}


class Reply(str):
    """A reply's text. `finish_reason` is "stop" if it ended by itself, and "length" if a limit cut it."""

    finish_reason: FinishReason

    def __new__(cls, text: str, finish_reason: FinishReason = "stop") -> Self:
        reply = super().__new__(cls, text)
        reply.finish_reason = finish_reason
        return reply

    @property
    def is_cut(self) -> bool:
        return self.finish_reason == "length"


def with_reply(record: Mapping[str, Any], reply: Reply | None, **others: Any) -> dict[str, Any]:
    """A column of the record's own that has a result's name is kept, as original_NAME."""
    line = dict(record)
    results = {"reply": reply, "finish_reason": None if reply is None else reply.finish_reason} | others
    for name, value in results.items():
        while name in line:
            line[name], value, name = value, line[name], f"original_{name}"
        line[name] = value
    return line


def as_json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN, which is how pandas writes a missing value, so that becomes null."""
    values = json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)
    return json.dumps(values, ensure_ascii=False).translate(_ESCAPES) + "\n"


def write_replies(file: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """The file appears whole or not at all."""
    staged = file.with_name(f".{file.name}.new")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with staged.open("w", encoding="utf-8") as lines:
            lines.writelines(map(as_json_line, records))
        staged.replace(file)
    except OSError as error:
        raise StorageError.writing(file, error) from None
