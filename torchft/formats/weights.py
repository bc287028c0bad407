"""Named tensors that are read a few rows at a time, wherever they lie."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch

from torchft.errors import ModelError
from torchft.formats.names import EMBEDDING, HEAD
from torchft.precision import DTYPES, dtype_name

ALL_ROWS = slice(None)
_PIECE_ELEMENTS = 1 << 22


class Weights(Protocol):
    """Tensors under the model's parameter names. What `read` returns must not be written to."""

    @property
    def shapes(self) -> Mapping[str, Sequence[int]]: ...

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]: ...

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor: ...


class Selection:
    """Tensors picked from other weights. `origins` maps each name to its holder and its name there."""

    def __init__(self, origins: Mapping[str, tuple[Weights, str]]) -> None:
        self._origins = origins
        self.shapes = {name: holder.shapes[key] for name, (holder, key) in origins.items()}
        self.dtypes = {name: holder.dtypes[key] for name, (holder, key) in origins.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        holder, key = self._origins[name]
        return holder.read(key, rows)


def overlay(*layers: Weights) -> Weights:
    """The tensors of all `layers`; where two have a name, the later one's."""
    return Selection({name: (layer, name) for layer in layers for name in layer.shapes})


def rename(weights: Weights, old_names: Mapping[str, str]) -> Weights:
    return Selection({name: (weights, old) for name, old in old_names.items()})


def pieces(shape: Sequence[int], rows: slice = ALL_ROWS) -> Iterator[slice]:
    """Cut `rows` of a tensor into runs of a few million elements."""
    start, stop, _ = rows.indices(shape[0])
    step = max(1, _PIECE_ELEMENTS // math.prod(shape[1:]))
    for first in range(start, stop, step):
        yield slice(first, min(first + step, stop))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(torch.uint8).numpy().data


def tie(weights: Weights, conflict: str) -> Weights:
    """`weights` with the tied matrix once, as the embedding. Files hold it under either name, or both."""
    names = {name: name for name in weights.shapes}
    if HEAD in names:
        del names[HEAD]
        if names.setdefault(EMBEDDING, HEAD) == EMBEDDING and not _equal(weights, EMBEDDING, HEAD):
            raise ModelError(conflict)
    return rename(weights, names)


def _equal(weights: Weights, first: str, second: str) -> bool:
    return weights.shapes[first] == weights.shapes[second] and all(
        torch.equal(weights.read(first, rows), weights.read(second, rows))
        for rows in pieces(weights.shapes[first])
    )


def check_weights(weights: Weights, expected: Mapping[str, Sequence[int]], complaint: str) -> None:
    """Raise `complaint`, with the details, unless `weights` are exactly the `expected` float tensors."""
    faults = {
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
        f"{len(found)} {fault} ({'; '.join(found[:3])}{'; ...' if len(found) > 3 else ''})"
        for fault, found in faults.items()
        if found
    ]
    if details:
        raise ModelError(f"{complaint}. Tensors: {', '.join(details)}")
