"""The states at one instant, as tensors and plain values, and their copy in host memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchft.checkpoint.manifest import encode, refuse
from torchft.distributed.shards import local_shard
from torchft.errors import CheckpointError

_ALIGNMENT = 64  # in bytes, of each tensor within a buffer


@dataclass
class Snapshot:
    """What one save writes: the parts' state dicts, split into plain values and named tensors."""

    parts: dict[str, Any]
    """Each part as JSON, with names in place of its tensors."""
    tensors: dict[str, torch.Tensor]
    """The live tensors by name. A background save looks only at their shapes and placements."""
    shards: dict[str, torch.Tensor]
    """This rank's shard of each tensor."""
    owners: dict[str, str]
    """The part that each tensor belongs to."""


def take_snapshot(state_dicts: Mapping[str, Any]) -> Snapshot:
    """Make a snapshot of each part's state dict. It refers to the live shards, and copies none."""
    snapshot = Snapshot(parts={}, tensors={}, shards={}, owners={})

    def keep_tensor(tensor: Any, name: str) -> str:
        """Add a tensor to the snapshot under `name`, or refuse a value that cannot be saved."""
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


class HostBuffers:
    """Copies of shards in host memory. The buffers are reused, since allocating is slower than copying."""

    def __init__(self) -> None:
        self._layout: set[tuple[str, torch.Size, torch.dtype]] = set()
        self._copies: dict[str, torch.Tensor] = {}

    # A buffer allocated in inference mode could not be written by a later save outside that mode.
    @torch.inference_mode(False)
    def copy(self, shards: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Copy `shards` to the host, and return the copies. The next call overwrites them."""
        layout = {(name, shard.shape, shard.dtype) for name, shard in shards.items()}
        if not layout <= self._layout:
            # The old buffers are freed before the new ones are made, so that the two never add up.
            self._layout = set()
            self._copies = {}
            self._copies = _allocate_like(shards)
            self._layout = layout
        for name, shard in shards.items():
            self._copies[name].copy_(shard, non_blocking=shard.is_cuda)
        for device in {shard.device for shard in shards.values() if shard.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return {name: self._copies[name] for name in shards}


def pinned_size(size: int) -> int:
    """The bytes that an allocation of pinned memory takes. torch rounds `size` up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


def pack_buffers(sizes: Sequence[int]) -> list[tuple[int, dict[int, int]]]:
    """Pack items of these sizes in bytes into a few buffers whose sizes are powers of two.

    A pinned buffer for each item would waste up to half of the memory. The result has, for each buffer, its
    size and the offset of each of its items, by the item's index in `sizes`.
    """
    aligned = [(size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT for size in sizes]
    pending = sorted(((size, item) for item, size in enumerate(aligned)), reverse=True)
    buffers = []
    while pending:
        total = sum(size for size, _ in pending)
        largest, _ = pending[0]
        # The largest power of two that the remaining items could fill, or one that holds the largest item.
        capacity = max(pinned_size(total + 1) // 2, pinned_size(largest))
        used = 0
        offsets = {}
        left = []
        for size, item in pending:
            if used + size <= capacity:
                offsets[item] = used
                used += size
            else:
                left.append((size, item))
        buffers.append((capacity, offsets))
        pending = left
    return buffers


def _allocate_like(shards: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Allocate an uninitialized host tensor like each shard. They are pinned if any shard is on a GPU."""
    items = list(shards.items())
    pinned = any(shard.is_cuda for shard in shards.values())
    copies = {}
    for capacity, offsets in pack_buffers([shard.nbytes for _, shard in items]):
        buffer = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=pinned).untyped_storage()
        for item, offset in offsets.items():
            name, shard = items[item]
            # A storage of its own, since torch.save writes a tensor's whole storage.
            storage = buffer[offset : offset + shard.nbytes]
            copies[name] = torch.empty(0, dtype=shard.dtype, device="cpu").set_(storage).view(shard.shape)
    return copies
