"""These functions say which part of a sharded weight a rank holds.

FSDP splits a weight's first dimension as `torch.chunk` does: each shard has ceil(rows / shards) rows until
the rows run out, so the last shards may be short or empty. A plain tensor counts as a single shard.
"""

from math import ceil, prod

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


@torch.no_grad()
def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of `tensor` as a plain tensor that shares its memory and has no gradient."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def mesh_position(weight: Tensor, dimension: str) -> tuple[int, int]:
    """Return this rank's index along the mesh's "shard" or "replicate" dimension, and its size."""
    if not isinstance(weight, DTensor) or dimension not in (weight.device_mesh.mesh_dim_names or ()):
        return 0, 1
    group = weight.device_mesh.get_group(dimension)
    return group.rank(), group.size()


def shard_rows(weight: Tensor, shard: int | None = None) -> range:
    """Return the indices of `weight`'s first dimension that a shard holds, by default this rank's."""
    own_shard, shards = mesh_position(weight, "shard")
    if shard is None:
        shard = own_shard
    rows_per_shard = ceil(weight.shape[0] / shards)
    return range(weight.shape[0])[shard * rows_per_shard : (shard + 1) * rows_per_shard]


def flattened_shard_rows(weight: Tensor, shard: int | None = None) -> range:
    """Return the rows of the matrix `weight.flatten(0, -2)` that a shard holds, by default this rank's.

    For a matrix these are `shard_rows`. A stack [experts, rows, columns] has `rows` of them for each expert.
    """
    held = shard_rows(weight, shard)
    rows_per_index = prod(weight.shape[1:-1])
    return range(held.start * rows_per_index, held.stop * rows_per_index)
