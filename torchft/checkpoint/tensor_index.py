"""tensors.json: where each tensor's bytes are stored, so that reading them needs no pickle."""

import ctypes
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError
from torch.distributed.checkpoint.api import CheckpointException

from torchft.checkpoint.manifest import damage_error, decode, read_error
from torchft.checkpoint.store import Checkpoint
from torchft.errors import CheckpointError, TorchftError

INDEX = "tensors.json"

_DTYPES = {
    str(kind).removeprefix("torch."): kind for kind in vars(torch).values() if type(kind) is torch.dtype
}


class Piece(NamedTuple):
    """A rectangular slice of a tensor, stored row-major from byte `start` of a file."""

    file: str
    start: NonNegativeInt
    offsets: list[NonNegativeInt]  # the index of its first element in the whole tensor
    sizes: list[NonNegativeInt]  # its shape


class StoredTensor(BaseModel):
    """One tensor's entry in tensors.json: its dtype, its whole shape, and the pieces that ranks wrote."""

    dtype: str
    shape: list[NonNegativeInt]
    pieces: list[Piece]

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "StoredTensor":
        """An entry with the dtype and shape of `tensor`, and no pieces yet."""
        return cls(dtype=str(tensor.dtype).removeprefix("torch."), shape=list(tensor.shape), pieces=[])

    @property
    def torch_dtype(self) -> torch.dtype:
        if self.dtype not in _DTYPES:
            raise CheckpointError(f"this torch has no dtype {self.dtype}. Upgrade torch")
        return _DTYPES[self.dtype]

    def is_whole(self) -> bool:
        """Whether the pieces lie within the tensor and add up to it."""
        for piece in self.pieces:
            if not len(piece.offsets) == len(piece.sizes) == len(self.shape):
                return False
            dimensions = zip(piece.offsets, piece.sizes, self.shape, strict=True)
            if any(offset + size > length for offset, size, length in dimensions):
                return False
        return sum(math.prod(piece.sizes) for piece in self.pieces) == math.prod(self.shape)


INDEX_SCHEMA = TypeAdapter(dict[str, StoredTensor])


def read_index(checkpoint: Checkpoint, parts: Sequence[str]) -> dict[str, StoredTensor]:
    """Read where the tensors of these parts are stored, by full names such as model.norm.weight."""
    names: list[str] = []
    for part in parts:
        if part not in checkpoint.parts:
            raise CheckpointError(
                f'{checkpoint.path} has no "{part}" part. It holds: {", ".join(checkpoint.parts)}'
            )
        decode(checkpoint.manifest.parts[part], find_tensor=names.append)  # only to collect the names
    path = checkpoint.path / INDEX
    try:
        index = INDEX_SCHEMA.validate_json(path.read_bytes())
        tensors = {name: index[name] for name in names}
    except OSError as error:
        raise read_error(path, error) from error
    except (ValidationError, KeyError) as error:
        raise damage_error(path, "is not the index of this checkpoint") from error
    for name, tensor in tensors.items():
        has_its_files = all(piece.file in checkpoint.manifest.files for piece in tensor.pieces)
        if not (has_its_files and tensor.is_whole()):
            raise damage_error(path, f"does not locate all of {name}")
    return tensors


def verify_parts(checkpoint: Checkpoint, parts: Sequence[str], rank: int = 0, ranks: int = 1) -> None:
    """Verify only the files that these parts need, since the optimizer's are most of a checkpoint."""
    checkpoint.verify(files=checkpoint.manifest.files.keys() & {INDEX})
    files = {piece.file for tensor in read_index(checkpoint, parts).values() for piece in tensor.pieces}
    checkpoint.verify(rank, ranks, files=files)


def read_slice(
    file: Path, descriptor: int, piece: Piece, corner: Sequence[int], target: torch.Tensor
) -> None:
    """Fill `target` with the slice of `piece` that has the shape of `target` and starts at index `corner`.

    `descriptor` is the piece's `file`, open for reading. `corner` counts from the piece's first element.
    """
    # The file is row-major, so whole rows of the piece are read, and any other dimension is cut afterwards.
    rows_shape = (*target.shape[:1], *piece.sizes[1:])
    is_plain_memory = (
        type(target) is torch.Tensor and target.is_cpu and target.is_contiguous() and not target.is_conj()
    )
    in_place = is_plain_memory and target.shape == rows_shape
    rows = target if in_place else torch.empty(rows_shape, dtype=target.dtype, device="cpu")
    first_row = corner[0] if corner else 0  # a scalar has no dimensions
    row_bytes = math.prod(piece.sizes[1:]) * target.itemsize
    position = piece.start + first_row * row_bytes
    # Not through numpy, which would forbid resizing the tensor's storage from then on.
    unread = memoryview((ctypes.c_char * rows.nbytes).from_address(rows.data_ptr()))
    while unread.nbytes:
        try:
            count = os.preadv(descriptor, [unread], position)
        except OSError as error:
            raise read_error(file, error) from error
        if count == 0:
            raise damage_error(file, "is cut short")
        unread = unread[count:]
        position += count
    if not in_place:
        for dim in range(1, target.dim()):
            rows = rows.narrow(dim, corner[dim], target.shape[dim])
        target.copy_(rows)


def open_data(file: Path) -> int:
    """Open one of a checkpoint's data files for reading, and return its descriptor."""
    try:
        return os.open(file, os.O_RDONLY)
    except OSError as error:
        raise read_error(file, error) from error


@contextmanager
def unwrap_dcp_errors() -> Iterator[None]:
    """Raise the first failed rank's own error in place of CheckpointException, which is not an Exception."""
    # DCP warns on every call without a process group. catch_warnings is not thread-safe, so filter it.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)", UserWarning)
    try:
        yield
    except CheckpointException as failure:
        error, _ = failure.failures[min(failure.failures)]
        raise error from (None if isinstance(error, TorchftError) else failure)
