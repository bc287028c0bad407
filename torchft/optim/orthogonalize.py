"""This module runs Muon's Newton-Schulz iteration on matrices whose rows are sharded over the ranks.

The iteration needs a whole matrix, so each matrix is gathered by one rank, which sends the result's rows
back. Matrices of one shape go in rounds, in which every rank gets an equal share. So the ranks finish
together, a share is one batched product, and memory is bounded by the round.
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
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_EPS = 1e-7


def newton_schulz(matrices: Tensor) -> Tensor:
    """Orthogonalize each of `matrices` [count, rows, columns] approximately, into the same shape.

    A result keeps its matrix's singular vectors, and has singular values near 1. Each iteration is x = a * x
    + (b * G + c * G @ G) @ x, where G is the Gram matrix x @ x.T.
    """
    a, b, c = _COEFFICIENTS
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices  # wide, so that the Gram matrix is the smaller of the two
    # Dividing by the Frobenius norm brings the singular values to at most 1. It is taken by rows first,
    # because a CPU's norm of a large tensor is inexact.
    norms = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    x = x / torch.linalg.vector_norm(norms, dim=1, keepdim=True).to(x.dtype).clamp(min=_EPS)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@dataclass(frozen=True)
class _Matrix:
    """One matrix to orthogonalize: a range of rows of a sharded tensor, which may stack several."""

    rows: range  # within its tensor
    shards: list[range]  # the tensor's rows that each shard has
    local: Tensor  # the rows of this matrix that this rank has

    def rows_in(self, shard: int) -> int:
        """Return how many of this matrix's rows the shard of that index holds."""
        held = self.shards[shard]
        return max(min(held.stop, self.rows.stop) - max(held.start, self.rows.start), 0)


def orthogonalize_(heights: Mapping[Tensor, Sequence[int]], dtype: torch.dtype) -> None:
    """Replace each matrix, in place, with its orthogonal form scaled to the RMS of an AdamW update.

    `heights` maps each tensor to the heights of the matrices that it holds, one below the other. The tensors
    must be on one mesh, and `dtype` is the iteration's. This is a collective.
    """
    if not heights:
        return
    worker = _Orthogonalizer(next(iter(heights)), dtype)
    by_shape: dict[tuple[int, int], list[_Matrix]] = defaultdict(list)
    for tensor, sizes in heights.items():
        shards = [flattened_shard_rows(tensor, shard) for shard in range(worker.shards)]
        local = local_shard(tensor).flatten(0, -2)  # [this rank's rows, width]
        offset = shards[worker.shard].start
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            own_rows = local[max(start - offset, 0) : max(stop - offset, 0)]
            by_shape[stop - start, local.shape[1]].append(_Matrix(range(start, stop), shards, own_rows))
    for (height, width), matrices in by_shape.items():
        per_rank = max(ROUND_ELEMENTS // (height * width), 1)
        per_round = per_rank * worker.shards * worker.replicas
        for batch in _split(matrices, ceil(len(matrices) / per_round)):
            # An orthogonal matrix has an RMS of 1 / sqrt(max(height, width)), and AdamW's update about 0.2.
            worker.run_round(batch, scale=0.2 * sqrt(max(height, width)))


class _Orthogonalizer:
    """This rank's part in orthogonalizing rounds of matrices, on the mesh that `tensor` is sharded over.

    Tensors that are offloaded to the host go to the mesh's device for the exchange and the products.
    """

    def __init__(self, tensor: Tensor, dtype: torch.dtype) -> None:
        self.shard, self.shards = mesh_position(tensor, "shard")
        self.replica, self.replicas = mesh_position(tensor, "replicate")
        self._tensor = tensor
        self._dtype = dtype
        self._device = tensor.device_mesh.device_type if isinstance(tensor, DTensor) else tensor.device

    def run_round(self, matrices: list[_Matrix], scale: float) -> None:
        """Orthogonalize `matrices`, all of one shape, and write this rank's rows back times `scale`.

        Each replica of the model computes a part of the round, and broadcasts its result to the others.
        """
        parts = _split(matrices, self.replicas)
        ours = self._within_replica(parts[self.replica]) if parts[self.replica] else None
        for replica, part in enumerate(parts):
            targets = [matrix.local for matrix in part if len(matrix.local)]
            if not targets:
                continue
            sizes = [len(target) for target in targets]
            rows = ours if replica == self.replica else self._empty(sum(sizes), targets[0].shape[1])
            assert rows is not None
            if self.replicas > 1:  # replicas with the same shard index hold the same rows
                dist.broadcast(rows, group=self._group("replicate"), group_src=replica)
            rows = rows.to(targets[0].device, targets[0].dtype).mul_(scale)
            torch.split_with_sizes_copy(rows, sizes, out=targets)

    def _within_replica(self, matrices: list[_Matrix]) -> Tensor:
        """Orthogonalize `matrices`, all of one shape, with the work spread over this replica's shards.

        One all-to-all gives each rank its share of the matrices whole, and a second returns the results' rows
        to the ranks that hold them. Returns this rank's rows of all the results, [rows, width].
        """
        shares = _split(matrices, self.shards)  # the matrices that each rank orthogonalizes
        own_share = shares[self.shard]
        height = len(matrices[0].rows)
        # counts[shard][i] is how many rows of this rank's ith matrix that shard holds.
        counts = [[matrix.rows_in(shard) for matrix in own_share] for shard in range(self.shards)]
        rows_to_rank = [sum(len(matrix.local) for matrix in share) for share in shares]
        rows_from_rank = [sum(of_shard) for of_shard in counts]

        rows = torch.cat([matrix.local for matrix in matrices]).to(self._device, self._dtype)
        rows = self._exchange(rows, sent=rows_to_rank, received=rows_from_rank)
        if own_share:
            # An exchange orders the pieces by shard, and the iteration needs them by matrix.
            rows = _transpose_pieces(rows, counts)
            rows = newton_schulz(rows.unflatten(0, (-1, height))).flatten(0, 1)
            rows = _transpose_pieces(rows, list(zip(*counts, strict=True)))
        return self._exchange(rows, sent=rows_from_rank, received=rows_to_rank)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send the next `sent[i]` of `rows` to shard i, and return the `received[i]` rows from each."""
        if self.shards == 1:
            return rows
        result = self._empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows, received, sent, self._group("shard"))
        return result

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _group(self, dimension: str) -> dist.ProcessGroup:
        """Return this rank's process group along the mesh's "shard" or "replicate" dimension."""
        return cast(DTensor, self._tensor).device_mesh.get_group(dimension)


def _transpose_pieces(rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
    """Reorder `rows`, which has pieces of `counts[i][j]` rows by i and then j, to be by j and then i.

    Muon's all-to-all orders the rows by the rank that holds them, and its iteration needs them by matrix.
    """
    pieces = rows.split([count for line in counts for count in line])
    inner = len(counts[0])
    return torch.cat([piece for j in range(inner) for piece in pieces[j::inner]])


def _split(matrices: list[_Matrix], parts: int) -> list[list[_Matrix]]:
    """Cut `matrices` into `parts` consecutive lists, whose lengths differ by at most one."""
    bounds = [len(matrices) * part // parts for part in range(parts + 1)]
    return [matrices[start:stop] for start, stop in pairwise(bounds)]
