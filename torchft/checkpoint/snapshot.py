"""Takes the states apart into tensors and plain values, at one instant."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torchft.checkpoint.values import encode, refuse
from torchft.errors import CheckpointError


@dataclass
class Snapshot:
    parts: dict[str, Any]
    """Each part as JSON, with names in place of its tensors."""
    tensors: dict[str, torch.Tensor]
    """The live tensors by name. A background save looks only at their shapes and placements."""
    shards: dict[str, torch.Tensor]
    """This rank's data of each."""
    owners: dict[str, str]
    """The part that each belongs to."""


def take_apart(state_dicts: Mapping[str, Any]) -> Snapshot:
    """A snapshot whose shards are still the live ones."""
    snapshot = Snapshot({}, {}, {}, {})

    def keep_tensor(tensor: Any, name: str) -> str:
        if not isinstance(tensor, torch.Tensor):
            refuse(tensor, name)
        if name in snapshot.tensors:
            raise CheckpointError(f"two tensors would both be saved as {name}. Rename one")
        if tensor.is_meta:
            raise CheckpointError(f"{name} is on the meta device. Give it memory first, as to_empty does")
        if tensor.layout != torch.strided:
            raise CheckpointError(f"{name} is sparse, which a checkpoint cannot hold. Make it dense")
        snapshot.tensors[name] = tensor
        snapshot.shards[name] = local_shard(tensor)
        return name

    for part, state_dict in state_dicts.items():
        snapshot.parts[part] = encode(state_dict, (part,), keep_tensor)
        snapshot.owners |= dict.fromkeys(snapshot.tensors.keys() - snapshot.owners.keys(), part)
    return snapshot


@torch.no_grad()
def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class HostBuffers:
    """Copies of shards in host memory, kept between saves because fresh pages cost more than the copying."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    # Made under inference mode, a buffer could not be written by a later save outside it.
    @torch.inference_mode(False)
    def copy(self, shards: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        self._buffers = {name: buffer for name, buffer in self._buffers.items() if name in shards}
        for name, shard in shards.items():
            buffer = self._buffers.get(name)
            if buffer is None or (buffer.shape, buffer.dtype) != (shard.shape, shard.dtype):
                buffer = torch.empty(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=shard.is_cuda)
            self._buffers[name] = buffer.copy_(shard, non_blocking=shard.is_cuda)
        for device in {shard.device for shard in shards.values() if shard.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return self._buffers
