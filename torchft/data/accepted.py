"""Reads lists of accepted answers, which Natural Questions and TriviaQA have in place of one reply."""

import json
from contextlib import suppress
from typing import Any

from torchft.data.columns import ColumnPattern, nested_value
from torchft.errors import BadRecordError
from torchft.tokenizer.messages import Fields, parsed


def accepted_answers(completion: ColumnPattern, fields: Fields, is_table_row: bool) -> list[str] | None:
    """Return `completion` filled with each item of the list that it names, or None if it names no list.

    For "It is {answer}." and {"answer": ["4", "four"]}, that is ["It is 4.", "It is four."].
    """
    values = {name: fields.get(name, nested_value(fields, name)) for name in sorted(completion.columns)}
    for name, value in values.items():
        if (items := _items(value, is_table_row)) is not None:
            return [completion.fill(values | {name: item}) for item in items]
    return None


def with_list_as_text(fields: Fields, column: str) -> Fields:
    """Return `fields` with a list of answers in `column` as JSON text, or it would be read as turns."""
    if isinstance(fields.get(column), list) and _items(fields[column], is_table_row=False):
        return fields | {column: json.dumps(fields[column], ensure_ascii=False, default=str)}
    return fields


def _items(value: Any, is_table_row: bool) -> list[Any] | None:
    """Return a list of answers without those that are null or blank, or None if `value` is no such list."""
    kinds: tuple[type, ...] = (str, int, float)
    if is_table_row:  # a cell holds its list as text. Without quotes it may be an interval, as [2, 5] is
        kinds = (str,)
        with suppress(BadRecordError):
            value = parsed(value, "a cell")
    if isinstance(value, dict) and len(value) == 1:  # as Search-R1's {"target": [...]}
        (value,) = value.values()
    if not isinstance(value, list):
        return None
    items = [item for item in value if item is not None and str(item).strip()]
    return items if all(isinstance(item, kinds) for item in items) else None
