"""data.prompt, data.completion and data.system: text with {column} in it."""

import json
import string
from typing import Any

from torchft.data.bad_record import BadRecordError
from torchft.data.messages import text_of
from torchft.errors import ConfigError

_BRACES = "Write a column as {name}, and a brace of its own as {{ or }}"


class ColumnPattern:
    """What stands in braces is a column's whole name: never an attribute, an index or a format."""

    def __init__(self, key: str, pattern: str) -> None:
        self._key = key
        try:
            parts = list(string.Formatter().parse(pattern))
        except ValueError as error:
            raise ConfigError(f"{key}: {error}. {_BRACES}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ConfigError(f"{key} has braces around something that is not a column's name. {_BRACES}")
        self._parts = [(text, name and name.strip().lower()) for text, name, _, _ in parts]
        self.columns = {name for _, name in self._parts if name is not None}

    def fill(self, fields: dict[str, Any]) -> str:
        return "".join(
            text + ("" if name is None else self._cell(fields, name)) for text, name in self._parts
        )

    def _cell(self, fields: dict[str, Any], name: str) -> str:
        if name not in fields:
            raise BadRecordError(
                f"{self._key} names the column {{{name}}}, which is missing or null here. "
                f"The columns are: {list_columns(fields)}"
            )
        value = fields[name]
        if isinstance(value, list | dict | bool):
            return json.dumps(value, ensure_ascii=False, default=str)
        return text_of(value, f"the column {name}") if isinstance(value, str | float) else str(value)


def list_columns(fields: dict[str, Any]) -> str:
    names = [name[:40] for name in fields]
    return ", ".join(names[:30] + ["..."] * (len(names) > 30)) or "none"


def suggest_mapping(fields: dict[str, Any]) -> str:
    """The lines of TOML that would make a chat of these columns."""
    if len(fields) < 2:
        return "Plain text goes in a column named text, and a table's first row must name its columns."
    texts = [name for name, value in fields.items() if isinstance(value, str) and "id" not in name.split("_")]
    names = texts if len(texts) >= 2 else list(fields)
    prompt, completion = (json.dumps(f"{{{name[:40]}}}", ensure_ascii=False) for name in names[:2])
    return f"To make a chat of them, put under [data]:\n  prompt = {prompt}\n  completion = {completion}"
