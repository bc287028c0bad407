"""This module converts experts' weights between the model's layout and the layouts on disk.

The model has each projection of all experts as one matrix, with the experts' rows end to end. An expert's
gate and up projections are together, the gate first. Files have one of two layouts:

    the model   mlp.experts.gate_up_proj.weight   [experts * 2 * ffn_dim, dim]
    stacked     mlp.experts.gate_up_proj          [experts, 2 * ffn_dim, dim]
    separate    mlp.experts.E.gate_proj.weight    [ffn_dim, dim], and so for up_proj and each expert E

down_proj is likewise. gpt-oss has the stacked layout alone, with its last two dimensions swapped, and with
biases. Its gate and up projections are interleaved, in files and in the model.

    the model   mlp.experts.gate_up_proj.bias     [experts * 2 * ffn_dim]
    stacked     mlp.experts.gate_up_proj_bias     [experts, 2 * ffn_dim]

Gemma 4's experts are always stacked, and are in the block and not in its `mlp`.

Every conversion is a view, which moves rows only as they are read.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from torchft.formats.families import FAMILIES
from torchft.formats.source import ModelSource
from torchft.formats.weights import ALL_ROWS, Weights, overlaps, overlay, rename
from torchft.model.targets import PARTS, linear_names

_OURS = re.compile(r"(.*?)(?:\.mlp)?\.experts\.(gate_up_proj|down_proj)\.weight")


def is_stacked(names: Iterable[str]) -> bool:
    """Return whether a model's tensor `names` show the stacked layout: one tensor for all experts."""
    return any(name.endswith(".experts.down_proj") for name in names)


def experts_from_disk(weights: Weights, source: ModelSource) -> Weights:
    """Return `weights` with their experts, in either layout on disk, as the model's matrices.

    Routers get the model's name too. Tensors that do not make up a whole projection keep their names, so that
    they are later reported as unexpected.
    """
    args = source.args
    family = FAMILIES[source.family]
    projections = [name for name in linear_names(args) if _OURS.fullmatch(f"{name}.weight")]
    if family.experts_input_first:
        weights = _Transposed(weights)
    biases: dict[str, tuple[str, tuple[int, ...]]] = {}
    joined: dict[str, list[str]] = {}  # for each of our matrices, the tensors on disk that make it up
    for name in projections:
        stacked_shape = weights.shapes.get(name, ())
        parts = _separate_names(f"{name}.weight", source)
        if len(stacked_shape) == 3 and stacked_shape[0] == args.n_experts:
            joined[f"{name}.weight"] = [name]
        elif all(part in weights.shapes for part in parts) and _alike(weights, parts):
            joined[f"{name}.weight"] = parts
        bias_shape = weights.shapes.get(f"{name}_bias", ())
        if len(bias_shape) == 2 and bias_shape[0] == args.n_experts:
            biases[f"{name}.bias"] = f"{name}_bias", (math.prod(bias_shape),)
    used = {part for parts in joined.values() for part in parts} | {name for name, _ in biases.values()}
    router = f".{family.expert_names.module}.{family.expert_names.router}."
    others = {name.replace(router, ".mlp.gate."): name for name in weights.shapes if name not in used}
    return overlay(rename(weights, others), _Joined(weights, joined), _Reshaped(weights, biases))


def experts_to_disk(weights: Weights, source: ModelSource, *, stacked: bool) -> Weights:
    """Return the model's `weights` with their experts in the stacked or the separate layout on disk."""
    family = FAMILIES[source.family]
    stacked = stacked or family.experts_input_first or source.args.architecture == "gemma4"
    module = "mlp" if stacked else family.expert_names.module
    experts = source.args.n_experts
    others: dict[str, str] = {}
    pieces: dict[str, _Piece] = {}
    biases: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, shape in weights.shapes.items():
        if ".experts." in name and name.endswith(".bias"):
            biases[name.replace(".bias", "_bias")] = name, (experts, shape[0] // experts)
        elif not _OURS.fullmatch(name):
            others[name.replace(".mlp.gate.", f".{module}.{family.expert_names.router}.")] = name
        elif stacked:
            rows = shape[0] // experts
            pieces[name.removesuffix(".weight")] = _Piece(name, 0, (experts, rows, shape[1]), stride=rows)
        else:
            parts = _separate_names(name, source)
            rows = shape[0] // len(parts)
            for index, part in enumerate(parts):
                pieces[part] = _Piece(name, index * rows, (rows, shape[1]))
    on_disk = overlay(rename(weights, others), _Pieces(weights, pieces), _Reshaped(weights, biases))
    return _Transposed(on_disk) if family.experts_input_first else on_disk


def experts_for_gguf(weights: Weights, experts: int) -> Weights:
    """Return the model's `weights` with their experts as llama.cpp has them.

    Each projection is one tensor [experts, outputs, inputs], and the gate and up projections are apart.
    """
    others: dict[str, str] = {}
    pieces: dict[str, _Piece] = {}
    for name, shape in weights.shapes.items():
        match = _OURS.fullmatch(name)
        if not match:
            others[name] = name
            continue
        projection = match[2]
        parts = PARTS.get(projection, [projection])  # gate_up_proj has two
        rows_per_expert = shape[0] // experts
        rows = rows_per_expert // len(parts)
        for index, part in enumerate(parts):
            piece = _Piece(name, index * rows, (experts, rows, shape[1]), stride=rows_per_expert)
            pieces[name.replace(projection, part)] = piece
    return overlay(rename(weights, others), _Pieces(weights, pieces))


def _alike(weights: Weights, names: list[str]) -> bool:
    """Return whether the tensors `names` are matrices of one shape and dtype, which can be joined."""
    kinds = {(*weights.shapes[name], weights.dtypes[name]) for name in names}
    return len(kinds) == 1 and len(weights.shapes[names[0]]) == 2


def _separate_names(name: str, source: ModelSource) -> list[str]:
    """Return the names, in the separate layout, of the parts of our matrix `name`, in its rows' order."""
    module, gate, up, down, _router = FAMILIES[source.family].expert_names
    layer, kind = _OURS.findall(name)[0]
    return [
        f"{layer}.{module}.experts.{expert}.{part}.weight"
        for expert in range(source.args.n_experts)
        for part in ((gate, up) if kind == "gate_up_proj" else (down,))
    ]


class _Transposed:
    """`Weights` in which each stack of experts' matrices has its last two dimensions swapped."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.dtypes = weights.dtypes
        self.shapes = {
            name: (shape[0], shape[2], shape[1]) if len(shape) == 3 else shape
            for name, shape in weights.shapes.items()
        }

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        values = self._weights.read(name, rows)
        return values.mT if values.ndim == 3 else values


class _Reshaped:
    """`Weights` that are small tensors of other `weights`. `origins` has their old names and new shapes."""

    def __init__(self, weights: Weights, origins: dict[str, tuple[str, tuple[int, ...]]]) -> None:
        self._weights = weights
        self._names = {name: origin for name, (origin, _) in origins.items()}
        self.shapes = {name: shape for name, (_, shape) in origins.items()}
        self.dtypes = {name: weights.dtypes[origin] for name, origin in self._names.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        return self._weights.read(self._names[name]).reshape(self.shapes[name])[rows]


class _Joined:
    """`Weights` whose every matrix has the rows of its `parts` in other `weights`, end to end.

    A matrix's parts are several matrices of one shape, or one tensor [experts, rows, columns].
    """

    def __init__(self, weights: Weights, parts: dict[str, list[str]]) -> None:
        self._weights = weights
        self._parts = parts
        self.dtypes = {name: weights.dtypes[keys[0]] for name, keys in parts.items()}
        self.shapes = {}
        for name, keys in parts.items():
            *leading, columns = weights.shapes[keys[0]]
            self.shapes[name] = len(keys) * math.prod(leading), columns

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Return `rows` of a joined matrix, reading only the parts that those rows lie in."""
        keys = self._parts[name]
        start, stop, _ = rows.indices(self.shapes[name][0])
        part_shape = self._weights.shapes[keys[0]]  # [rows, columns], or [experts, rows, columns]
        pieces = []
        for index, own_rows in overlaps(start, stop, part_shape[-2]):
            if len(part_shape) == 2:
                pieces.append(self._weights.read(keys[index], own_rows))
            else:
                pieces.append(self._weights.read(keys[0], slice(index, index + 1))[0, own_rows])
        return torch.cat(pieces)


class _Piece(NamedTuple):
    """The place of a tensor on disk within the one of our matrices that it is cut from."""

    matrix: str  # the name of our matrix
    first_row: int
    shape: tuple[int, ...]
    stride: int = 0  # with three dimensions: the matrix's rows from one expert to the next


class _Pieces:
    """`Weights` whose every tensor is cut from a matrix of other `weights`, as its `_Piece` says."""

    def __init__(self, weights: Weights, pieces: dict[str, _Piece]) -> None:
        self._weights = weights
        self._pieces = pieces
        self.shapes = {name: piece.shape for name, piece in pieces.items()}
        self.dtypes = {name: weights.dtypes[piece.matrix] for name, piece in pieces.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Return `rows` of a piece. For a piece [experts, rows, columns], `rows` picks whole experts.

        A piece is a tensor of an export, which is cut from one of the model's matrices. Those hold all the
        experts' rows end to end, `stride` rows for each.
        """
        matrix, first, shape, stride = self._pieces[name]
        start, stop, _ = rows.indices(shape[0])
        if len(shape) == 2:
            return self._weights.read(matrix, slice(first + start, first + stop))
        firsts = range(first + start * stride, first + stop * stride, stride)
        return torch.stack([self._weights.read(matrix, slice(row, row + shape[1])) for row in firsts])
