"""Loads a verified checkpoint into live states: strictly, and on any layout."""

import itertools
import os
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

from torchft.checkpoint.dcp_errors import plain_errors
from torchft.checkpoint.index import Piece, StoredTensor, open_data, read_box, read_index
from torchft.checkpoint.snapshot import take_apart
from torchft.checkpoint.states import OptimizerState
from torchft.checkpoint.store import Checkpoint
from torchft.checkpoint.values import decode
from torchft.errors import CheckpointError
from torchft.ranks import Ranks

_DIFFERENCES_SHOWN = 8


def load_states(checkpoint: Checkpoint, states: Mapping[str, Stateful], ranks: Ranks) -> None:
    """Collective. Nothing is changed unless everything matches on all ranks."""
    with ranks.together():
        index = read_index(checkpoint, list(states))
        saved = {part: decode(checkpoint.manifest.parts[part]) for part in states}
        live = {
            part: state.ready_for(saved[part])
            if isinstance(state, OptimizerState)
            else _with_room(state.state_dict(), checkpoint.manifest.parts[part], index)
            for part, state in states.items()
        }
        tensors = take_apart(live).tensors
        _refuse_differences(
            checkpoint, [*_tensor_differences(index, tensors), *_key_differences(saved, live)]
        )
    # Reading needs no word between the ranks.
    with ranks.together(), plain_errors(), torch.no_grad():
        reader, planner = _Reader(checkpoint.path, index), dcp.DefaultLoadPlanner(flatten_state_dict=False)
        dcp.load(tensors, storage_reader=reader, planner=planner, no_dist=True)
    with ranks.together():
        for part, state in states.items():
            state.load_state_dict(decode(checkpoint.manifest.parts[part], tensors.__getitem__))


def _with_room(
    live: dict[str, Any], encoded: dict[str, Any], index: dict[str, StoredTensor]
) -> dict[str, Any]:
    """A value that is still None takes whatever was saved for it, with its tensors whole and on the CPU."""

    def allocate(name: str) -> torch.Tensor:
        return torch.empty(index[name].shape, dtype=index[name].torch_dtype, device="cpu")

    return {
        key: decode(encoded.get(key), allocate) if value is None else value for key, value in live.items()
    }


def _tensor_differences(index: dict[str, StoredTensor], tensors: dict[str, torch.Tensor]) -> Iterator[str]:
    yield from _name_differences(list(index), list(tensors))
    for name in sorted(index.keys() & tensors.keys()):
        saved, live = index[name], StoredTensor.like(tensors[name])
        if (saved.dtype, saved.shape) != (live.dtype, live.shape):
            yield f"{name} is {saved.dtype} {saved.shape} there, and {live.dtype} {live.shape} here"


def _key_differences(saved: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
    """Only the top level of each part is compared, so that a dict of plain values below it may grow."""
    saved_keys, live_keys = (
        [f"{part}.{key}" for part in side for key in side[part]] for side in (saved, live)
    )
    return _name_differences(saved_keys, live_keys)


def _name_differences(saved: list[str], live: list[str]) -> Iterator[str]:
    yield from (f"{name} is not in the checkpoint" for name in sorted({*live} - {*saved}))
    yield from (f"{name} is only in the checkpoint" for name in sorted({*saved} - {*live}))


def _refuse_differences(checkpoint: Checkpoint, differences: list[str]) -> None:
    if not differences:
        return
    lines = list(dict.fromkeys(differences))
    if len(lines) > _DIFFERENCES_SHOWN:
        lines[_DIFFERENCES_SHOWN:] = [f"and {len(lines) - _DIFFERENCES_SHOWN} more"]
    raise CheckpointError(
        f"{checkpoint.path} does not match what it is loaded into:\n"
        + "".join(f"  {line}\n" for line in lines)
        + "Build the model and the optimizer as they were when it was saved"
    )


class _Reader(dcp.FileSystemReader):
    """DCP works out which pieces this rank needs. They are read as raw bytes, and `.metadata` not at all."""

    def __init__(self, folder: Path, index: dict[str, StoredTensor]) -> None:
        super().__init__(folder)
        self._folder, self._index = folder, index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({name: _dcp_form(tensor) for name, tensor in self._index.items()}, storage_data={})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        in_file_order = sorted(plan.items, key=self._piece)
        for name, items in itertools.groupby(in_file_order, key=lambda item: self._piece(item).file):
            file = self._folder / name
            descriptor = open_data(file)
            try:
                for item in items:
                    target = planner.resolve_tensor(item).detach()
                    read_box(file, descriptor, self._piece(item), item.storage_offsets, target)
            finally:
                os.close(descriptor)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _piece(self, item: ReadItem) -> Piece:
        assert item.storage_index.index is not None
        return self._index[item.storage_index.fqn].pieces[item.storage_index.index]


def _dcp_form(tensor: StoredTensor) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(one.offsets), torch.Size(one.sizes)) for one in tensor.pieces]
    return TensorStorageMetadata(TensorProperties(tensor.torch_dtype), torch.Size(tensor.shape), chunks)
