"""A copy of what an adapter run trains, as it was at the start: the reference of a KL penalty."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchft.distributed.shards import local_shard


class StartingAdapter:
    """This copies `weights`, shard by shard. With the base, which never changes, that is the starting model.

    It can be a part of a checkpoint, so that a resume does not need the first stage's files.
    """

    def __init__(self, weights: Mapping[str, nn.Parameter]) -> None:
        self._weights = weights
        self._copies = {name: weight.detach().clone() for name, weight in weights.items()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the model its starting values for a while. It must not be gathered on entry or on exit."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._copies)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, copy in self._copies.items():
            copy.copy_(state[name])

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self._weights.items():
            live, kept = local_shard(weight), local_shard(self._copies[name])
            values = live.clone()
            live.copy_(kept)
            kept.copy_(values)
