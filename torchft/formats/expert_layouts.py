"""Experts on disk: a matrix for each expert, or a tensor of three dimensions for all of them.

The model has each projection of all experts as one matrix, with the experts' rows end to end.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from torchft.formats.families import FAMILIES
from torchft.formats.source import ModelSource
from torchft.formats.weights import ALL_ROWS, Weights, overlaps, overlay, rename
from torchft.model.targets import PARTS

_OURS = re.compile(r"(.*)\.mlp\.experts\.(gate_up_proj|down_proj)\.weight")


def is_stacked(names: Iterable[str]) -> bool:
    return any(name.endswith(".experts.down_proj") for name in names)


def experts_from_disk(weights: Weights, source: ModelSource) -> Weights:
    """Tensors that do not make up a whole projection keep their names, to be reported as unexpected."""
    args, module = source.args, FAMILIES[source.family].expert_names.module
    layers = [f"model.layers.{layer}" for layer in range(args.n_layers) if args.has_experts(layer)]
    joined: dict[str, list[str]] = {}
    for name in (f"{layer}.mlp.experts.{kind}" for layer in layers for kind in ("gate_up_proj", "down_proj")):
        parts = _separate_names(f"{name}.weight", source)
        if len(shape := weights.shapes.get(name, ())) == 3 and shape[0] == args.n_experts:
            joined[f"{name}.weight"] = [name]
        elif all(part in weights.shapes for part in parts) and _alike(weights, parts):
            joined[f"{name}.weight"] = parts
    used = {part for parts in joined.values() for part in parts}
    others = {
        name.replace(f".{module}.gate.", ".mlp.gate."): name for name in weights.shapes if name not in used
    }
    return overlay(rename(weights, others), _Joined(weights, joined))


def experts_to_disk(weights: Weights, source: ModelSource, *, stacked: bool) -> Weights:
    module = "mlp" if stacked else FAMILIES[source.family].expert_names.module
    others, pieces = {}, dict[str, _Piece]()
    for name, shape in weights.shapes.items():
        if not _OURS.fullmatch(name):
            others[name.replace(".mlp.gate.", f".{module}.gate.")] = name
        elif stacked:
            rows = shape[0] // (experts := source.args.n_experts)
            pieces[name.removesuffix(".weight")] = _Piece(name, 0, (experts, rows, shape[1]), rows)
        else:
            rows = shape[0] // len(parts := _separate_names(name, source))
            pieces |= {part: _Piece(name, i * rows, (rows, shape[1])) for i, part in enumerate(parts)}
    return overlay(rename(weights, others), _Pieces(weights, pieces))


def experts_for_gguf(weights: Weights, experts: int) -> Weights:
    """Three dimensions, with the gate and up projections apart."""
    others, pieces = {}, dict[str, _Piece]()
    for name, (rows, *columns) in weights.shapes.items():
        if not (match := _OURS.fullmatch(name)):
            others[name] = name
            continue
        kinds, stride = PARTS.get(match[2], [match[2]]), rows // experts
        for i, kind in enumerate(kinds):
            size = stride // len(kinds)
            pieces[name.replace(match[2], kind)] = _Piece(name, i * size, (experts, size, *columns), stride)
    return overlay(rename(weights, others), _Pieces(weights, pieces))


def _alike(weights: Weights, names: list[str]) -> bool:
    kinds = {(*weights.shapes[name], weights.dtypes[name]) for name in names}
    return len(kinds) == 1 and len(weights.shapes[names[0]]) == 2


def _separate_names(name: str, source: ModelSource) -> list[str]:
    """In the order of our matrix's rows."""
    module, gate, up, down = FAMILIES[source.family].expert_names
    layer, kind = _OURS.findall(name)[0]
    return [
        f"{layer}.{module}.experts.{expert}.{part}.weight"
        for expert in range(source.args.n_experts)
        for part in ((gate, up) if kind == "gate_up_proj" else (down,))
    ]


class _Joined:
    """Each is the rows of several matrices of one shape, or of one tensor of three dimensions."""

    def __init__(self, weights: Weights, parts: dict[str, list[str]]) -> None:
        self._weights, self._parts = weights, parts
        self.dtypes = {name: weights.dtypes[keys[0]] for name, keys in parts.items()}
        self.shapes = {}
        for name, keys in parts.items():
            *leading, columns = weights.shapes[keys[0]]
            self.shapes[name] = len(keys) * math.prod(leading), columns

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        keys, (start, stop, _) = self._parts[name], rows.indices(self.shapes[name][0])
        shape, pieces = self._weights.shapes[keys[0]], []
        for index, own in overlaps(start, stop, shape[-2]):
            if len(shape) == 2:
                pieces.append(self._weights.read(keys[index], own))
            else:
                pieces.append(self._weights.read(keys[0], slice(index, index + 1))[0, own])
        return torch.cat(pieces)


class _Piece(NamedTuple):
    matrix: str  # that it is cut from
    first_row: int
    shape: tuple[int, ...]
    stride: int = 0  # with three dimensions: the matrix's rows from one expert to the next


class _Pieces:
    def __init__(self, weights: Weights, pieces: dict[str, _Piece]) -> None:
        self._weights, self._pieces = weights, pieces
        self.shapes = {name: piece.shape for name, piece in pieces.items()}
        self.dtypes = {name: weights.dtypes[piece.matrix] for name, piece in pieces.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        matrix, first, shape, stride = self._pieces[name]
        start, stop, _ = rows.indices(shape[0])
        if len(shape) == 2:
            return self._weights.read(matrix, slice(first + start, first + stop))
        firsts = range(first + start * stride, first + stop * stride, stride)
        return torch.stack([self._weights.read(matrix, slice(row, row + shape[1])) for row in firsts])
