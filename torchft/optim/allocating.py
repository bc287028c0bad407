"""The base class of the built-in optimizers, which can create their state without taking a step."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class AllocatingOptimizer(Optimizer):
    """An optimizer that can create a weight's state on request.

    torch's optimizers create state only inside `step`, which may be slow or need every rank. A resume needs
    empty state to load into, and the memory planner needs the state's size, so both call `initial_state`.
    """

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        """Return the state that `weight` has before its first step. Tensors are sharded like `weight`."""
        raise NotImplementedError

    def _state_of(self, weight: Tensor) -> dict[str, Any]:
        """Return the state of `weight`, which is created on first use."""
        if not self.state[weight]:
            self.state[weight] = self.initial_state(weight)
        return self.state[weight]
