"""Small agreements between ranks, on the CPU and apart from the training traffic."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchft.errors import TorchftError, TrainingError

T = TypeVar("T")


class Ranks:
    """All ranks of the job, on a gloo group of their own; or this process alone.

    Making one is a collective, as is every method. Use each instance from one thread at a time.
    """

    def __init__(self, timeout: timedelta | None = None, *, alone: bool = False) -> None:
        alone = alone or not dist.is_initialized()
        self.rank = 0 if alone else dist.get_rank()
        self.size = 1 if alone else dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=timeout) if self.size > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has set it."""
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes, group=self.group)
        return (votes > 0).tolist()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks after the block, and fail on all if it failed on one.

        The block must hold no collective, since a rank that fails would never reach it.
        """
        try:
            yield
        except Exception as error:
            kind = type(error) if isinstance(error, TorchftError) else TrainingError
            message = str(error) if isinstance(error, TorchftError) else f"{type(error).__name__}: {error}"
            self.any(True)
            self.gather((kind, message))
            raise
        if not self.any(False)[0]:
            return
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                kind, message = failure
                raise kind(f"rank {rank}: {message}")

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
        self.group = None
