"""What one forward pass asks of the adapter, and how that reaches a module whose `forward` takes only `x`.

An `AdapterCall` travels in the blocks' `Context`, and the kernels take it as an argument. A plain module
cannot: users hook and wrap `q_proj`, `mlp` or `lm_head` as they would in transformers, and their wrappers
pass on the input alone. So whoever calls such a module makes the value current for the length of that call.
Nothing is stored on a module, and two passes, or two threads, never see each other's values.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AdapterCall:
    """How the adapter takes part in one forward pass."""

    on: bool = True  # if not, the pass computes what the base does
    seed: int = 0  # of the dropout masks
    # Dropout masks that were drawn ahead, by the layer's name: [tokens, in_features], True where kept.
    # A layer that has none here draws its own.
    masks: Mapping[str, Tensor] = field(default_factory=dict)


class Current(Generic[T]):
    """A value that a caller hands to the modules that it calls, past any wrappers between them."""

    def __init__(self, name: str, default: T):
        self._variable = ContextVar(name, default=default)

    def get(self) -> T:
        return self._variable.get()

    @contextmanager
    def set(self, value: T) -> Iterator[None]:
        """Make `value` the current one inside a `with` block. Backward must set it again to recompute."""
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)


ADAPTER_ON = AdapterCall()
OUTSIDE_A_PASS = AdapterCall()  # what a module gets that is called by itself, and not by its model
CURRENT_ADAPTER = Current("adapter", OUTSIDE_A_PASS)
