"""The JSON files that describe a model."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from torchft.errors import ModelError

Schema = TypeVar("Schema", bound=BaseModel)


def read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {file} as JSON: {error}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{file} should hold a JSON object")
    return values


def write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def validate(schema: type[Schema], values: dict[str, Any], file: Path) -> Schema:
    """`values` as a `schema`, or an error that names the file and its wrong keys."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise ModelError(f"{file} cannot be used: {'; '.join(faults)}") from None
