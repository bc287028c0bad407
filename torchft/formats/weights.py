"""`Weights` are named tensors that are read a few rows at a time, wherever they are stored.

Loading, hashing and exporting all go through that one interface, so none of them holds a whole model in
memory. The functions here rename, combine, check and hash any `Weights`.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

from torchft.errors import ModelError
from torchft.model.args import EMBEDDING, HEAD
from torchft.precision import DTYPES, dtype_name

ALL_ROWS = slice(None)
_PIECE_ELEMENTS = 1 << 22


class Weights(Protocol):
    """A read-only collection of tensors, usually under the model's parameter names."""

    @property
    def shapes(self) -> Mapping[str, Sequence[int]]:
        """Each tensor's shape, by its name."""

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        """Each tensor's dtype, by its name."""

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Return `rows` of a tensor's first dimension, on the CPU. The result must not be written to."""


class WeightsView:
    """`Weights` that are picked from other `Weights`, and not copied.

    `origins` maps each name to the `Weights` that hold the tensor, and its name there.
    """

    def __init__(self, origins: Mapping[str, tuple[Weights, str]]) -> None:
        self._origins = origins
        self.shapes = {name: holder.shapes[key] for name, (holder, key) in origins.items()}
        self.dtypes = {name: holder.dtypes[key] for name, (holder, key) in origins.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        holder, key = self._origins[name]
        return holder.read(key, rows)


class InMemoryWeights:
    """`Weights` over tensors that are in memory already, on any device."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        return self._tensors[name].detach()[rows].cpu()


def overlay(*layers: Weights) -> Weights:
    """Return the tensors of all `layers` as one `Weights`. Where two have a name, the later one wins."""
    return WeightsView({name: (layer, name) for layer in layers for name in layer.shapes})


def rename(weights: Weights, old_names: Mapping[str, str]) -> Weights:
    """Return a view of `weights` under new names. `old_names` maps each new name to its old one.

    A tensor that `old_names` does not mention is left out.
    """
    return WeightsView({name: (weights, old) for name, old in old_names.items()})


def row_slices(shape: Sequence[int], rows: slice = ALL_ROWS) -> Iterator[slice]:
    """Cut `rows` of a tensor of this `shape` into consecutive slices of a few million elements each."""
    if not shape:  # a scalar, as towers have
        yield ALL_ROWS
        return
    start, stop, _ = rows.indices(shape[0])
    step = max(1, _PIECE_ELEMENTS // math.prod(shape[1:]))
    for first in range(start, stop, step):
        yield slice(first, min(first + step, stop))


def overlaps(start: int, stop: int, size: int) -> Iterator[tuple[int, slice]]:
    """Split the rows from `start` to `stop` among consecutive groups of `size` rows, such as experts.

    Yields the index of each group that the rows reach, and the rows counted from that group's first. For
    example, `overlaps(3, 6, 4)` yields (0, slice(3, 4)) and (1, slice(0, 2)).
    """
    for group in range(start // size, math.ceil(stop / size)):
        yield group, slice(max(start - group * size, 0), min(stop - group * size, size))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a CPU tensor in row-major order, without a copy if it is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def tie(weights: Weights, conflict: str) -> Weights:
    """Return `weights` with the matrix that the embedding and the head share just once, as the embedding.

    Files hold that matrix under either name, or both. If both differ, the error `conflict` is raised.
    """
    names = {name: name for name in weights.shapes}
    if HEAD in names:
        del names[HEAD]
        if EMBEDDING not in names:
            names[EMBEDDING] = HEAD
        elif not _equal(weights, EMBEDDING, HEAD):
            raise ModelError(conflict)
    return rename(weights, names)


def _equal(weights: Weights, first: str, second: str) -> bool:
    """Return whether the tensors named `first` and `second` have the same shape and values."""
    return weights.shapes[first] == weights.shapes[second] and all(
        torch.equal(weights.read(first, rows), weights.read(second, rows))
        for rows in row_slices(weights.shapes[first])
    )


def check_weights(weights: Weights, expected: Mapping[str, Sequence[int]], message: str) -> None:
    """Raise `message`, with the details, unless `weights` are just the `expected` float tensors."""
    problems = {
        "missing": [name for name in expected if name not in weights.shapes],
        "unexpected": [name for name in weights.shapes if name not in expected],
        "of another shape": [
            f"{name} is {list(shape)}, not {list(expected[name])}"
            for name, shape in weights.shapes.items()
            if name in expected and tuple(shape) != tuple(expected[name])
        ],
        "not fp32, bf16 or fp16": [
            f"{name} is {dtype_name(dtype)}"
            for name, dtype in weights.dtypes.items()
            if dtype not in DTYPES.values()
        ],
    }
    details = [
        f"{len(found)} {problem} ({'; '.join(found[:3])}{'; ...' if len(found) > 3 else ''})"
        for problem, found in problems.items()
        if found
    ]
    if details:
        raise ModelError(f"{message}. Tensors: {', '.join(details)}")


def fingerprint(weights: Weights) -> str:
    """Return a hash of every tensor's name, shape, dtype and values, computed in this process alone."""
    return combine_hashes([hash_shard(weights, 0, 1)])


def hash_shard(weights: Weights, rank: int, ranks: int) -> list[bytes]:
    """Return the hashes of the tensors that fall to `rank`, when `ranks` ranks share a `fingerprint`.

    Tensors are dealt out in order of size, to balance the work. `combine_hashes` joins the ranks' results.
    """
    names = sorted(weights.shapes, key=lambda name: (math.prod(weights.shapes[name]), name))
    digests = []
    for name in names[rank::ranks]:
        digest = hashlib.sha256(
            f"{name} {list(weights.shapes[name])} {dtype_name(weights.dtypes[name])}".encode()
        )
        for rows in row_slices(weights.shapes[name]):
            digest.update(raw_bytes(weights.read(name, rows)))
        digests.append(digest.digest())
    return digests


def combine_hashes(shares: Iterable[list[bytes]]) -> str:
    """Join every rank's result of `hash_shard` into one hash, which is the same for any number of ranks."""
    return hashlib.sha256(b"".join(sorted(digest for share in shares for digest in share))).hexdigest()


def sample_hash(weights: Weights) -> str:
    """Return a hash of the first row of a few tensors: a cheap sign of whether the weights have changed."""
    digest = hashlib.sha256()
    names = sorted(weights.shapes)
    for name in names[:: max(1, len(names) // 8)]:
        digest.update(raw_bytes(weights.read(name, slice(0, 1))))
    return digest.hexdigest()
