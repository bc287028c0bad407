"""The models that an algorithm runs beside the one in training: a teacher, or the model as it started."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchft.distributed.shards import local_shard


class StartingAdapter:
    """A copy of what an adapter run trains, as it was at first. With the base, it is the starting model.

    It copies `weights` shard by shard. It can be a part of a checkpoint, so that a resume does not need the
    first stage's files.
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
        """Exchange the values of this rank's shards of the live weights with those of the copies."""
        for name, weight in self._weights.items():
            live = local_shard(weight)
            kept = local_shard(self._copies[name])
            live_values = live.clone()
            live.copy_(kept)
            kept.copy_(live_values)


@dataclass(frozen=True)
class OtherModel:
    """A model that only runs forward, through `Engine.forward`.

    `module` is a frozen model of its own. Or it is the module in training, which becomes the starting model
    when its adapter is turned off, or is replaced by `starting_adapter`.
    """

    module: nn.Module
    adapter_off: bool = False
    starting_adapter: StartingAdapter | None = None
