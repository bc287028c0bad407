"""The mesh says how a job's ranks are arranged. This module does not import torch."""

from dataclasses import dataclass
from typing import Self

from torchft.config import ParallelConfig
from torchft.errors import ConfigError


@dataclass(frozen=True)
class Mesh:
    """An arrangement of ranks as `replicate` copies of the model, each sharded over `shard` ranks.

    Context parallelism adds no ranks: of the same ranks, each `context` neighbours share a micro-batch.
    """

    replicate: int
    shard: int
    context: int = 1

    @classmethod
    def of(cls, config: ParallelConfig, ranks: int) -> Self:
        """Return the mesh that `config` asks for on `ranks` ranks. Its counts must divide `ranks`."""
        for key, count in ("replicate", config.replicate), ("context", config.context):
            if ranks % count:
                raise ConfigError(
                    f"parallel.{key} = {count} does not divide the number of ranks, {ranks}. "
                    f"These would: {', '.join(map(str, divisors(ranks)))}"
                )
        return cls(config.replicate, ranks // config.replicate, config.context)

    @property
    def size(self) -> int:
        return self.replicate * self.shard

    @property
    def data_parallel_size(self) -> int:
        """The number of ways in which a step's examples are split."""
        return self.size // self.context

    @property
    def communicators(self) -> int:
        """The number of NCCL communicators of a rank. Each takes GPU memory outside torch's allocator.

        A group of one rank needs none, and the first group of all ranks shares the default group's.
        """
        if self.size == 1:
            return 0
        sizes = [size for size in (self.replicate, self.shard, self.context) if size > 1]
        return len(sizes) if self.size in sizes else len(sizes) + 1

    def groups(self) -> dict[str, list[list[int]]]:
        """Return the ranks of each of FSDP's process groups, by the name of the mesh's dimension.

        Neighbours share a copy of the model, so that its traffic stays within a node if it can. Two copies on
        four ranks give {"replicate": [[0, 2], [1, 3]], "shard": [[0, 1], [2, 3]]}.
        """
        shard = self.neighbours(self.shard)
        replicate = [list(column) for column in zip(*shard, strict=True)]
        return {"replicate": replicate, "shard": shard} if self.replicate > 1 else {"shard": shard}

    def neighbours(self, count: int) -> list[list[int]]:
        """Return all ranks in consecutive groups of `count`, such as [[0, 1], [2, 3]]."""
        return [list(range(first, first + count)) for first in range(0, self.size, count)]


def divisors(number: int) -> list[int]:
    """Return the whole numbers that divide `number`, from the smallest."""
    return [count for count in range(1, number + 1) if number % count == 0]
