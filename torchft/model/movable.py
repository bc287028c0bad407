"""Moving a group of tensors as one."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor


class Movable:
    """A base for classes whose attributes include tensors and other Movables. Each method gives a copy."""

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device | str) -> Self:
        # A copy to the host that does not block could be read before it has arrived.
        non_blocking = torch.device(device).type != "cpu"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def _map(self, move: Callable[[Tensor], Tensor]) -> Self:
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Movable):
                vars(moved)[name] = move(value) if isinstance(value, Tensor) else value._map(move)
        return moved
