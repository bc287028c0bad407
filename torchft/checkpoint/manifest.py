"""manifest.json: what a checkpoint holds, under a hash of its own."""

import errno
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, StringConstraints, ValidationError

from torchft.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"

# Every format starts so, which tells a newer checkpoint from a damaged one.
_OPENING = b'{"sha256": "'
_SEAL_END = len(_OPENING) + 64

FileName = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")]


class DamagedCheckpointError(CheckpointError):
    """A file of the checkpoint is not as it was written."""


class FileEntry(BaseModel):
    size: int
    sha256: str


class Manifest(BaseModel):
    format: int = FORMAT
    step: int
    score: float | None
    saved_at: str
    written_by: dict[str, str]
    ranks: int
    files: dict[FileName, FileEntry]
    metadata: Any
    parts: dict[str, Any]

    def sealed(self) -> bytes:
        """The file's bytes: a JSON object whose first value is the hash of everything after it."""
        rest = b'",' + json.dumps(self.model_dump(), indent=1, allow_nan=False).encode()[1:] + b"\n"
        return _OPENING + hashlib.sha256(rest).hexdigest().encode() + rest


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = path.read_bytes()
    except OSError as error:
        raise read_error(path, error) from error
    if content[:_SEAL_END] != _OPENING + hashlib.sha256(content[_SEAL_END:]).hexdigest().encode():
        raise damage(path, "does not match its hash")
    try:
        fields = json.loads(content)
        if fields.get("format") != FORMAT:
            raise CheckpointError(
                f"{folder} has checkpoint format {fields.get('format')}, and this torchft reads format "
                f"{FORMAT}. Upgrade torchft"
            )
        return Manifest.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
        raise damage(path, "is not a manifest") from error


def damage(file: Path, fault: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"checkpoint {file.parent} is damaged: {file.name} {fault}")


def read_error(file: Path, error: OSError) -> CheckpointError:
    """Tell damage from faults that say nothing about the checkpoint, such as a missing permission."""
    if error.errno == errno.ENOENT and not file.parent.exists():
        return CheckpointError(
            f"checkpoint {file.parent} is gone. If its run is live and pruned it, try again"
        )
    if error.errno == errno.ENOENT:
        return damage(file, "is missing")
    if error.errno in (errno.EIO, errno.EISDIR):
        return damage(file, f"cannot be read ({error.strerror})")
    return CheckpointError(f"cannot read {file}: {error.strerror}")
