"""Reads the values of a tool call's arguments, in each notation that chat templates write them in.

A reader takes a `Cursor` and moves it past what it has read. Text that it cannot read is a ValueError, whose
message is fit to show to the model that wrote the call.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

_PYTHON_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_GEMMA_QUOTE = re.escape('<|"|>')
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
# The names that JSON Schema has for each type of value, other than a string.
_SCHEMA_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


@dataclass
class Cursor:
    """A `Cursor` is a place in a text that is being read from left to right."""

    text: str
    position: int = 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """Move past any white space and a regular expression, if that comes next, and return its match."""
        match = re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        """Move past a regular expression that must come next. `what` names it in the error."""
        return self.take(pattern) or self.fail(what)

    def fail(self, what: str) -> NoReturn:
        """Raise the error that `what` should have come next."""
        found = self.text[self.position :].strip()[:20]
        raise ValueError(f"expected {what}, and found {repr(found) if found else 'the end of the reply'}")


def read_json(cursor: Cursor) -> Any:
    """Read a JSON value. A string may have raw line breaks, which models often write in code."""
    cursor.take("")
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: cursor.fail("JSON with finite numbers"))
    try:
        value, cursor.position = decoder.raw_decode(cursor.text, cursor.position)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON: {error.msg.removesuffix(' at')}") from None
    return value


def read_python(cursor: Cursor) -> Any:
    """Read a value as Python or JSON spells it, or in a mixture of the two."""
    return _read_nested(cursor, _take_python_string)


def read_gemma(cursor: Cursor) -> Any:
    """Read a value in Gemma 4's notation, as in {city:<|"|>Oslo<|"|>,days:[1,2]}. Nothing is escaped."""
    return _read_nested(cursor, _take_gemma_string)


def typed_value(text: str, schema: Any) -> Any:
    """Return the value of an argument that was written without quotes, as in XML.

    There `5` is a number or a string, and only the parameter's JSON `schema` can tell which. It is a string
    if the schema allows strings and not numbers. With no schema, a text that spells a value is that value.
    """
    cursor = Cursor(text)
    try:
        value = read_python(cursor)
        cursor.expect(r"\Z", "the end")
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):  # the quotes are a part of the text
        return text
    allowed = _allowed_types(schema)
    return text if "string" in allowed and not allowed & _SCHEMA_TYPES[type(value)] else value


def _allowed_types(schema: Any) -> set[str]:
    """Return the names of the types that a JSON schema allows, or an empty set if it does not say."""
    match schema:
        case {"nullable": True}:
            return {"null"} | _allowed_types(schema | {"nullable": False})
        case {"type": str(name)}:
            return {"string" if name.lower() in ("str", "string") else name.lower()}
        case {"type": list(names)}:
            return {str(name) for name in names}
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return {name for choice in choices for name in _allowed_types(choice)}
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            return {"string"}
    return set()


def _read_nested(cursor: Cursor, take_string: Callable[[Cursor], str | None]) -> Any:
    """Read a string, number, constant, list or object. `take_string` reads a string, if one comes next."""
    if (string := take_string(cursor)) is not None:
        return string
    if cursor.take(r"\["):
        items = []
        while not cursor.take(r"\]"):
            items.append(_read_nested(cursor, take_string))
            cursor.expect(r",|(?=\])", "a comma or ]")
        return items
    if cursor.take(r"\{"):
        fields = {}
        while not cursor.take(r"\}"):
            key = take_string(cursor)
            if key is None:
                key = cursor.expect(r"([^:,{}]+)", "a key")[1].strip()
            cursor.expect(":", "a colon")
            fields[key] = _read_nested(cursor, take_string)
            cursor.expect(r",|(?=\})", "a comma or }")
        return fields
    if constant := cursor.take("(True|False|None)"):
        return _PYTHON_CONSTANTS[constant[1]]
    return read_json(cursor)


def _take_python_string(cursor: Cursor) -> str | None:
    """Read a string in single or double quotes, with Python's escapes, if one comes next."""
    if not (quoted := cursor.take(f"({_PYTHON_STRING})")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which stays as it is
            return str(ast.literal_eval(quoted[1].replace("\n", r"\n").replace("\r", r"\r")))
    except SyntaxError as error:
        raise ValueError(f"invalid string: {error.msg}") from None


def _take_gemma_string(cursor: Cursor) -> str | None:
    """Read a string between two of Gemma's quote tokens, if one comes next."""
    quoted = cursor.take(f"{_GEMMA_QUOTE}(.*?){_GEMMA_QUOTE}")
    return quoted[1] if quoted else None
