"""Muon's Newton-Schulz iteration on sharded matrices, each of which is gathered by one rank.

Matrices of one shape go in rounds, in which every rank gets an equal share. So the ranks finish together,
a share is one batched product, and memory is bounded by the round.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil, sqrt
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchft.distributed.shards import flattened_shard_rows, local_shard, mesh_position

ROUND_ELEMENTS = 1 << 25  # a rank's share of a round, unless one matrix is larger

# The constants of torch.optim.Muon.
_COEFFICIENTS, _ITERATIONS, _EPS = (3.4445, -4.7750, 2.0315), 5, 1e-7


def newton_schulz(matrices: Tensor) -> Tensor:
    """For each of [count, rows, columns], a matrix with its singular vectors and singular values near 1."""
    (a, b, c), tall = _COEFFICIENTS, matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    # By rows first, because a CPU's norm of a large tensor is inexact.
    norms = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    x = x / torch.linalg.vector_norm(norms, dim=1, keepdim=True).to(x.dtype).clamp(min=_EPS)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@dataclass(frozen=True)
class _Matrix:
    rows: range  # within its tensor
    shards: list[range]  # the tensor's rows that each shard has
    local: Tensor  # the rows of this matrix that this rank has

    def count(self, shard: int) -> int:
        held = self.shards[shard]
        return max(min(held.stop, self.rows.stop) - max(held.start, self.rows.start), 0)


def orthogonalize_(heights: Mapping[Tensor, Sequence[int]], dtype: torch.dtype) -> None:
    """Collective. Replace each matrix with its orthogonal form, scaled to the RMS of an AdamW update.

    The tensors are on one mesh. Each has matrices of the given heights, one below the other.
    """
    if not heights:
        return
    first = next(iter(heights))
    layout = _Layout(first, dtype)
    by_shape: dict[tuple[int, int], list[_Matrix]] = defaultdict(list)
    for tensor, sizes in heights.items():
        shards = [flattened_shard_rows(tensor, shard) for shard in range(layout.shards)]
        local, offset = local_shard(tensor).flatten(0, -2), shards[layout.shard].start
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            mine = local[max(start - offset, 0) : max(stop - offset, 0)]
            by_shape[stop - start, local.shape[1]].append(_Matrix(range(start, stop), shards, mine))
    for (height, width), matrices in by_shape.items():
        most = max(ROUND_ELEMENTS // (height * width), 1) * layout.shards * layout.replicas
        for batch in _split(matrices, ceil(len(matrices) / most)):
            layout.run_round(batch, scale=0.2 * sqrt(max(height, width)))


class _Layout:
    """This rank's place in the mesh. Offloaded tensors go to its device for the exchange and the products."""

    def __init__(self, tensor: Tensor, dtype: torch.dtype) -> None:
        self.shard, self.shards = mesh_position(tensor, "shard")
        self.replica, self.replicas = mesh_position(tensor, "replicate")
        self._tensor, self._dtype = tensor, dtype
        self._device = tensor.device_mesh.device_type if isinstance(tensor, DTensor) else tensor.device

    def run_round(self, matrices: list[_Matrix], scale: float) -> None:
        """Each replica takes a part of the round, and passes the result on to the others."""
        parts = _split(matrices, self.replicas)
        ours = self._within_replica(parts[self.replica]) if parts[self.replica] else None
        for replica, part in enumerate(parts):
            targets = [matrix.local for matrix in part if len(matrix.local)]
            if not targets:
                continue
            sizes = [len(target) for target in targets]
            rows = ours if replica == self.replica else self._empty(sum(sizes), targets[0].shape[1])
            assert rows is not None
            if self.replicas > 1:
                dist.broadcast(rows, group=self._group("replicate"), group_src=replica)
            rows = rows.to(targets[0].device, targets[0].dtype).mul_(scale)
            torch.split_with_sizes_copy(rows, sizes, out=targets)

    def _within_replica(self, matrices: list[_Matrix]) -> Tensor:
        """This rank's rows of all the results."""
        shares, shards = _split(matrices, self.shards), range(self.shards)
        mine, height = shares[self.shard], len(matrices[0].rows)
        # An exchange orders this rank's matrices' pieces by shard, and the products need them by matrix.
        counts = [[matrix.count(shard) for matrix in mine] for shard in shards]
        held, owned = [sum(len(matrix.local) for matrix in share) for share in shares], [*map(sum, counts)]

        rows = torch.cat([matrix.local for matrix in matrices]).to(self._device, self._dtype)
        rows = self._exchange(rows, held, owned)
        if mine:
            rows = _transpose_pieces(rows, counts)
            rows = newton_schulz(rows.unflatten(0, (-1, height))).flatten(0, 1)
            rows = _transpose_pieces(rows, [*zip(*counts, strict=True)])
        return self._exchange(rows, owned, held)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.shards == 1:
            return rows
        result = self._empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows, received, sent, self._group("shard"))
        return result

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _group(self, dimension: str) -> dist.ProcessGroup:
        return cast(DTensor, self._tensor).device_mesh.get_group(dimension)


def _transpose_pieces(rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
    """`rows` has pieces of `counts[i][j]` rows, ordered by i and then j. Order them by j and then i."""
    pieces, inner = rows.split([count for line in counts for count in line]), len(counts[0])
    return torch.cat([piece for j in range(inner) for piece in pieces[j::inner]])


def _split(matrices: list[_Matrix], parts: int) -> list[list[_Matrix]]:
    bounds = [len(matrices) * part // parts for part in range(parts + 1)]
    return [matrices[start:stop] for start, stop in pairwise(bounds)]
