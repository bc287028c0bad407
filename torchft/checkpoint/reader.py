"""Reads a checkpoint into live states, on any number of ranks, or one tensor at a time."""

import itertools
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.stateful import Stateful
from torch.futures import Future

from torchft.checkpoint.manifest import decode
from torchft.checkpoint.snapshot import take_snapshot
from torchft.checkpoint.states import AdaptiveState
from torchft.checkpoint.store import Checkpoint
from torchft.checkpoint.tensor_index import (
    Piece,
    StoredTensor,
    open_data,
    read_index,
    read_slice,
    unwrap_dcp_errors,
)
from torchft.distributed.ranks import Ranks
from torchft.errors import CheckpointError

_DIFFERENCES_SHOWN = 8


def load_states(checkpoint: Checkpoint, states: Mapping[str, Stateful], ranks: Ranks) -> None:
    """Load each part of a verified checkpoint into the state of that name. Every rank must call this.

    Nothing is changed unless all names, shapes and dtypes match on all ranks.
    """
    with ranks.sync_errors():
        index = read_index(checkpoint, list(states))
        saved = {part: decode(checkpoint.manifest.parts[part]) for part in states}
        live = {}
        for part, state in states.items():
            template = state.template(saved[part]) if isinstance(state, AdaptiveState) else state.state_dict()
            live[part] = _allocate_missing(template, checkpoint.manifest.parts[part], index)
        tensors = take_snapshot(live).tensors
        _refuse_differences(
            checkpoint, [*_tensor_differences(index, tensors), *_key_differences(saved, live)]
        )
    # Reading needs no collective.
    with ranks.sync_errors(), unwrap_dcp_errors(), torch.no_grad():
        reader = _Reader(checkpoint.path, index)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        dcp.load(tensors, storage_reader=reader, planner=planner, no_dist=True)
    with ranks.sync_errors():
        for part, state in states.items():
            state.load_state_dict(decode(checkpoint.manifest.parts[part], tensors.__getitem__))


def _allocate_missing(
    live: dict[str, Any], encoded: dict[str, Any], index: dict[str, StoredTensor]
) -> dict[str, Any]:
    """Replace each None in the state dict `live` with room for what was saved under its key.

    `encoded` is that part as the manifest holds it. Its tensors are allocated unsharded, on the CPU.
    """

    def allocate(name: str) -> torch.Tensor:
        return torch.empty(index[name].shape, dtype=index[name].torch_dtype, device="cpu")

    return {
        key: decode(encoded.get(key), allocate) if value is None else value for key, value in live.items()
    }


def _tensor_differences(index: dict[str, StoredTensor], tensors: dict[str, torch.Tensor]) -> Iterator[str]:
    """Yield a line for each tensor that is only saved, only live, or of another dtype or shape."""
    yield from _name_differences(list(index), list(tensors))
    for name in sorted(index.keys() & tensors.keys()):
        saved = index[name]
        live = StoredTensor.like(tensors[name])
        if (saved.dtype, saved.shape) != (live.dtype, live.shape):
            yield f"{name} is {saved.dtype} {saved.shape} there, and {live.dtype} {live.shape} here"


def _key_differences(saved: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each key of a part that is only saved, or only live.

    Only the top level of each part is compared, so that a dict of plain values below it may grow.
    """
    saved_keys = [f"{part}.{key}" for part in saved for key in saved[part]]
    live_keys = [f"{part}.{key}" for part in live for key in live[part]]
    return _name_differences(saved_keys, live_keys)


def _name_differences(saved: list[str], live: list[str]) -> Iterator[str]:
    """Yield a line for each name that only one of the two lists has."""
    yield from (f"{name} is not in the checkpoint" for name in sorted({*live} - {*saved}))
    yield from (f"{name} is only in the checkpoint" for name in sorted({*saved} - {*live}))


def _refuse_differences(checkpoint: Checkpoint, differences: list[str]) -> None:
    """Raise an error that lists the first few differences, if there are any."""
    if not differences:
        return
    lines = list(dict.fromkeys(differences))  # a missing tensor may also be a missing key
    if len(lines) > _DIFFERENCES_SHOWN:
        lines[_DIFFERENCES_SHOWN:] = [f"and {len(lines) - _DIFFERENCES_SHOWN} more"]
    raise CheckpointError(
        f"{checkpoint.path} does not match what it is loaded into:\n"
        + "".join(f"  {line}\n" for line in lines)
        + "Build the model and the optimizer as they were when it was saved"
    )


class _Reader(dcp.FileSystemReader):
    """A storage reader for torch.distributed.checkpoint (DCP) that unpickles nothing.

    DCP plans which pieces this rank needs. They are found in tensors.json, in place of DCP's `.metadata`, and
    read as raw bytes.
    """

    def __init__(self, folder: Path, index: dict[str, StoredTensor]) -> None:
        super().__init__(folder)
        self._folder = folder
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({name: _dcp_form(tensor) for name, tensor in self._index.items()}, storage_data={})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Fill this rank's tensors with the slices that `plan` lists, opening each file once."""
        in_file_order = sorted(plan.items, key=self._piece)
        for name, items in itertools.groupby(in_file_order, key=lambda item: self._piece(item).file):
            file = self._folder / name
            descriptor = open_data(file)
            try:
                for item in items:
                    target = planner.resolve_tensor(item).detach()
                    read_slice(file, descriptor, self._piece(item), item.storage_offsets, target)
            finally:
                os.close(descriptor)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _piece(self, item: ReadItem) -> Piece:
        """The stored piece that one item of DCP's plan reads from."""
        assert item.storage_index.index is not None
        return self._index[item.storage_index.fqn].pieces[item.storage_index.index]


def _dcp_form(tensor: StoredTensor) -> TensorStorageMetadata:
    """An entry of tensors.json, as DCP's planner expects it."""
    chunks = [ChunkStorageMetadata(torch.Size(one.offsets), torch.Size(one.sizes)) for one in tensor.pieces]
    return TensorStorageMetadata(TensorProperties(tensor.torch_dtype), torch.Size(tensor.shape), chunks)


class TensorReader:
    """Reads the tensors of one part one at a time, by their names within the part.

    Verify the checkpoint first. The part's files stay open, so that reading goes on if a live run prunes the
    checkpoint.
    """

    def __init__(self, checkpoint: Checkpoint, part: str) -> None:
        index = read_index(checkpoint, [part])
        self._folder = checkpoint.path
        self._tensors = {name.removeprefix(f"{part}."): tensor for name, tensor in index.items()}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.dtypes = {name: tensor.torch_dtype for name, tensor in self._tensors.items()}
        self._descriptors: dict[str, int] = {}
        for file in {piece.file for tensor in index.values() for piece in tensor.pieces}:
            self._descriptors[file] = open_data(self._folder / file)
            weakref.finalize(self, os.close, self._descriptors[file])

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        """Read a tensor, or a slice of its rows, onto the CPU. Only those rows' bytes are read."""
        shape = self.shapes[name]
        first_row = 0
        if shape:  # a scalar has no rows
            first_row, stop, _ = rows.indices(shape[0])
            shape = (max(stop - first_row, 0), *shape[1:])
        result = torch.empty(shape, dtype=self.dtypes[name], device="cpu")
        for piece in self._tensors[name].pieces:
            # Where the piece begins in `result`. That is negative if it begins above the first row.
            starts = [offset - first_row if dim == 0 else offset for dim, offset in enumerate(piece.offsets)]
            overlap = tuple(
                slice(max(start, 0), max(start + size, 0))
                for start, size in zip(starts, piece.sizes, strict=True)
            )
            target = result[overlap]
            corner = [max(-start, 0) for start in starts]
            if target.numel():
                read_slice(self._folder / piece.file, self._descriptors[piece.file], piece, corner, target)
        return result
