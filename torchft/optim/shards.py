"""Which part of a weight a rank holds. FSDP splits the first dimension, and the last shards may be empty."""

from math import ceil, prod

from torch import Tensor
from torch.distributed.tensor import DTensor


def mesh_position(weight: Tensor, dimension: str) -> tuple[int, int]:
    """This rank's index along "shard" or "replicate", and how many ranks there are along it."""
    if not isinstance(weight, DTensor) or dimension not in (weight.device_mesh.mesh_dim_names or ()):
        return 0, 1
    group = weight.device_mesh.get_group(dimension)
    return group.rank(), group.size()


def shard_rows(weight: Tensor, shard: int, shards: int) -> range:
    """A shard's rows, counted in `weight.flatten(0, -2)`."""
    each = ceil(weight.shape[0] / shards) * prod(weight.shape[1:-1])
    return range(prod(weight.shape[:-1]))[shard * each : (shard + 1) * each]
