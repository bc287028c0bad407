"""Lets rank 0 of a simulated job save and resume, though the other ranks write nothing.

Rank 0 writes its own shards as it really would. In the checkpoint's index, each other rank's shard points at
those same bytes. That takes a patch of torchft.
"""

from typing import Any


def save_alone(checkpoint: Any) -> None:
    """`checkpoint` is the package torch.distributed.checkpoint. Make it plan for this rank only."""
    start = checkpoint.utils._DistWrapper.__init__

    def start_alone(self: Any, group: Any, use_dist: bool, coordinator_rank: int) -> None:
        start(self, group, False, coordinator_rank)

    checkpoint.utils._DistWrapper.__init__ = start_alone


def repeat_in_index(writer: Any) -> None:
    """`writer` is the module torchft.checkpoint.writer."""
    write_index = writer._write_index

    def write_whole_index(folder: Any, snapshot: Any, pieces: list[tuple[str, Any]]) -> None:
        whole = []
        for name, piece in dict(pieces).items():  # every rank has reported rank 0's
            shape = snapshot.tensors[name].shape
            if not shape:
                whole.append((name, piece))
                continue
            rows, *columns = piece.sizes
            for first in range(0, shape[0], rows):
                offsets, sizes = [first, *piece.offsets[1:]], [min(rows, shape[0] - first), *columns]
                whole.append((name, piece._replace(offsets=offsets, sizes=sizes)))
        write_index(folder, snapshot, whole)

    writer._write_index = write_whole_index
