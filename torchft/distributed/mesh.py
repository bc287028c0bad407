"""How a job's ranks are arranged. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Self

from torchft.config import ParallelConfig
from torchft.errors import ConfigError


@dataclass(frozen=True)
class Mesh:
    """`replicate` copies of the model, each sharded over `shard` ranks.

    Apart from that, `context` ranks share each micro-batch.
    """

    replicate: int
    shard: int
    context: int = 1

    @classmethod
    def of(cls, config: ParallelConfig, ranks: int) -> Self:
        for key, count in {"replicate": config.replicate, "context": config.context}.items():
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
        """How many ways a step's examples are split."""
        return self.size // self.context

    @property
    def communicators(self) -> int:
        """How many NCCL communicators a rank has. Each takes GPU memory outside torch's allocator.

        A group of one rank needs none, and the first group of all ranks shares the default group's.
        """
        if self.size == 1:
            return 0
        sizes = [size for size in (self.replicate, self.shard, self.context) if size > 1]
        return len(sizes) if self.size in sizes else len(sizes) + 1

    def groups(self) -> dict[str, list[list[int]]]:
        """The ranks of each of FSDP's process groups, by dimension.

        Neighbours share a copy of the model, so that its traffic stays within a node if it can.
        """
        shard = self.neighbours(self.shard)
        replicate = [list(column) for column in zip(*shard, strict=True)]
        return {"replicate": replicate, "shard": shard} if self.replicate > 1 else {"shard": shard}

    def neighbours(self, count: int) -> list[list[int]]:
        """The ranks in groups of `count`."""
        return [list(range(first, first + count)) for first in range(0, self.size, count)]


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]
