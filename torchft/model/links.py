"""What passes between blocks beside the residual stream. Only Gemma 4's blocks have any of it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# The residual stream. From a block that lends, it is followed by the operands that are lent.
BlockOutput = Tensor | tuple[Tensor, ...]


class Links(NamedTuple):
    """A block's further inputs and outputs in one pass. Each has a row for each node, and gets a gradient."""

    borrowed: tuple[Tensor, ...] = ()  # an earlier block's keys and values, which follow this one's queries
    inputs: tuple[Tensor, ...] = ()  # what the stage after mixing reads, such as a per-layer embedding
    lends: bool = False  # whether a later block borrows this one's keys and values

    def lent(self, projected: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Pick what the block lends from its mixer's operands: all but the queries, or nothing."""
        return tuple(projected[1:]) if self.lends else ()

    def output(self, x: Tensor, projected: Sequence[Tensor]) -> BlockOutput:
        """Make what the block returns, from its residual stream `x` and its mixer's operands."""
        return (x, *self.lent(projected)) if self.lends else x


NO_LINKS = Links()
