"""Python values as strict JSON and back, with tags for what JSON lacks."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from torchft.errors import CheckpointError


def refuse(value: object, name: str) -> str:
    raise CheckpointError(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot hold there. Use None, booleans, "
        "numbers, strings, lists, tuples and dicts, and in a state also tensors"
    )


def encode(value: Any, path: tuple[Any, ...], keep_tensor: Callable[[Any, str], str] = refuse) -> Any:
    """A copy of `value` for json.dumps. `keep_tensor` takes all that is not plain, and returns its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(float(value))}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, (*path, place), keep_tensor) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        entries = {key: encode(item, (*path, key), keep_tensor) for key, item in value.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in entries):
            return entries
        return {"$dict": [[encode(key, (*path, key)), item] for key, item in entries.items()]}
    return {"$tensor": keep_tensor(value, ".".join(map(str, path)))}


def decode(value: Any, find_tensor: Callable[[str], Any] = str) -> Any:
    """The inverse of `encode`. By default each tensor's name stands in its place."""
    match value:
        case list():
            return [decode(item, find_tensor) for item in value]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, find_tensor))
        case {"$dict": pairs}:
            return dict(decode(pairs, find_tensor))
        case {"$tensor": name}:
            return find_tensor(name)
        case dict():
            return {key: decode(item, find_tensor) for key, item in value.items()}
    return value
