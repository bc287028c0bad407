"""manifest.json: a checkpoint's file list and non-tensor values, protected by its own hash."""

import errno
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, StringConstraints, ValidationError

from torchft.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"

# Every format version starts with this hash, so a newer format is not mistaken for damage.
_HASH_PREFIX = b'{"sha256": "'
_HASH_END = len(_HASH_PREFIX) + 64

FileName = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")]


class DamagedCheckpointError(CheckpointError):
    """A file of the checkpoint is not as it was written."""


class TensorName(str):
    """The name under which a tensor is stored, standing in the place of that tensor."""


class FileEntry(BaseModel):
    """The size in bytes and the hash of one of a checkpoint's files."""

    size: int
    sha256: str


class Manifest(BaseModel):
    """A `Manifest` is the content of a checkpoint's manifest.json.

    That file is written last, so a folder that has one holds a whole checkpoint.
    """

    format: int = FORMAT
    step: int
    score: float | None  # lower is better
    saved_at: str
    written_by: dict[str, str]  # the versions of torchft and torch
    ranks: int  # how many saved it
    files: dict[FileName, FileEntry]
    metadata: Any  # as `encode` gives it
    parts: dict[str, Any]  # each part's state dict, as `encode` gives it

    def to_bytes(self) -> bytes:
        """The file's bytes: a JSON object whose first value is the hash of everything after it."""
        fields = json.dumps(self.model_dump(), indent=1, allow_nan=False).encode()
        rest = b'",' + fields.removeprefix(b"{") + b"\n"
        return _HASH_PREFIX + hashlib.sha256(rest).hexdigest().encode() + rest


def read_manifest(folder: Path) -> Manifest:
    """Read and verify the manifest of the checkpoint in `folder`."""
    try:
        return parse_manifest((folder / MANIFEST).read_bytes(), folder)
    except OSError as error:
        raise read_error(folder / MANIFEST, error) from error


def parse_manifest(content: bytes, folder: Path) -> Manifest:
    """Check a manifest's bytes against their hash, and parse them. `folder` is only named in errors."""
    path = folder / MANIFEST
    if content[:_HASH_END] != _HASH_PREFIX + hashlib.sha256(content[_HASH_END:]).hexdigest().encode():
        raise damage_error(path, "does not match its hash")
    try:
        fields = json.loads(content)
        if fields.get("format") != FORMAT:
            raise CheckpointError(
                f"{folder} has checkpoint format {fields.get('format')}, and this torchft reads format "
                f"{FORMAT}. Upgrade torchft"
            )
        return Manifest.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
        raise damage_error(path, "is not a manifest") from error


def damage_error(file: Path, problem: str) -> DamagedCheckpointError:
    """The error for a damaged file. `problem` follows the file's name, as in "is missing"."""
    return DamagedCheckpointError(f"checkpoint {file.parent} is damaged: {file.name} {problem}")


def read_error(file: Path, error: OSError) -> CheckpointError:
    """The error for a checkpoint's file that could not be read.

    Only real damage gives a DamagedCheckpointError, which makes a resume go back to an earlier checkpoint. A
    missing permission, for one, does not.
    """
    if error.errno == errno.ENOENT and not file.parent.exists():
        return CheckpointError(
            f"checkpoint {file.parent} is gone. If its run is live and pruned it, try again"
        )
    if error.errno == errno.ENOENT:
        return damage_error(file, "is missing")
    if error.errno in (errno.EIO, errno.EISDIR):
        return damage_error(file, f"cannot be read ({error.strerror})")
    return CheckpointError(f"cannot read {file}: {error.strerror}")


def refuse(value: object, name: str) -> str:
    """Raise the error for a value that a checkpoint cannot hold. It fits `encode`'s `keep_tensor`."""
    raise CheckpointError(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot hold there. Use None, booleans, "
        "numbers, strings, lists, tuples and dicts, and in a state also tensors"
    )


def encode(value: Any, path: tuple[Any, ...], keep_tensor: Callable[[Any, str], str] = refuse) -> Any:
    """Return a copy of `value` that JSON can hold, and from which `decode` restores the types.

    `path` is the keys that lead to `value`. `keep_tensor` is given each value of any other type, with its
    dotted path, and returns the name that it stores the value under. With `path` ("opt",):

        {"betas": (0.9, 0.99), "m": tensor}  ->  {"betas": {"$tuple": [0.9, 0.99]}, "m": {"$tensor": "opt.m"}}
    """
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


def decode(value: Any, find_tensor: Callable[[str], Any] = TensorName) -> Any:
    """Undo `encode`. `find_tensor` gives the tensor for a name, and by default the name stands for it."""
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
