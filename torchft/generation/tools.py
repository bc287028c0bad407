"""Describes a Python function to a model as a tool, by its type hints and its docstring."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter

from torchft.errors import ConfigError

Schema = dict[str, Any]


def describe_tool(name: str, function: Callable[..., Any], *, is_method: bool = False) -> Schema:
    """Return a function's description in OpenAI's form, which chat templates take in their list of tools.

    For the usual types it equals that of transformers' `get_json_schema`, so a served export gets the prompt
    that it was trained with. With `is_method`, the first parameter is `self`, and is left out.
    """
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    if not (docstring.description or "").strip():
        raise ConfigError(f"the tool {name} has no docstring, which is what tells the model what it does")
    try:
        hints = get_type_hints(function, include_extras=True)
    except (NameError, TypeError) as error:
        raise ConfigError(f"the type hints of the tool {name} cannot be read: {error}") from None
    described = {each.arg_name: " ".join((each.description or "").split()) for each in docstring.params}

    parameters = list(inspect.signature(function).parameters.values())
    properties = {}
    required = []
    for parameter in parameters[1:] if is_method else parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name not in hints:
            raise ConfigError(f"the tool {name} has no type hint for its parameter {parameter.name}: add one")
        try:
            properties[parameter.name] = _json_schema(hints[parameter.name], described.get(parameter.name))
        except PydanticUserError:
            raise ConfigError(
                f"the tool {name} takes {parameter.name} as {hints[parameter.name]}, which JSON cannot hold"
            ) from None
        if parameter.default is parameter.empty:
            required.append(parameter.name)

    arguments: Schema = {"type": "object", "properties": properties}
    if required:
        arguments["required"] = required
    tool = {"name": name, "description": (docstring.description or "").strip(), "parameters": arguments}
    if "return" in hints:
        with suppress(PydanticUserError):  # the model only reads the result as text
            tool["return"] = _json_schema(
                hints["return"], docstring.returns.description if docstring.returns else None
            )
    return {"type": "function", "function": tool}


def _json_schema(hint: Any, description: str | None) -> Schema:
    """Return the JSON schema of a type, with its keys in the order in which transformers writes them."""
    schema = TypeAdapter(hint).json_schema()
    match schema:
        case {"anyOf": [only, {"type": "null"}]}:  # an Optional
            schema = _type_first(only) | {"nullable": True}
        case _:
            schema = _type_first(schema)
    return schema | {"description": description} if description else schema


def _type_first(schema: Schema) -> Schema:
    """Return a schema with "type" as its first key. A template prints the keys in their order."""
    return {"type": schema["type"]} | schema if "type" in schema else schema
