"""What a layer keeps of earlier tokens while a model generates: its `LayerState`.

Generation runs two kinds of forward pass. A `Prefill` computes prompts, or what is added to them between
turns. A `Decoding` pass gives each running sequence one more token. Attention's state is a KV cache
(kv_cache.py), where a sequence has pages. A recurrent layer's is a `RecurrentState`, where it has a row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchft.model.batch import MicroBatch, make_batch, trace_paths
from torchft.model.pages import PagePool, PageTable, Runs

Result = TypeVar("Result")

# A layer's state in one pass. It is called with what `Mixer.project` gave for the pass's tokens, which it
# takes in, and it returns what `Mixer.mix` would.
BoundState = Callable[..., Tensor]


class Span(NamedTuple):
    """A `Span` is the part of one prompt, start:stop, that a pass computes.

    The prompt's first `start` tokens are those of the span before, which may belong to an earlier pass.
    A span that `continues` has them in its own row instead, and later spans take no notice of it.
    """

    start: int
    stop: int
    row: int | None  # where the prompt's state goes, if this span completes the prompt
    # The lengths of this prompt's prefixes from which later spans may start, ascending. Only a state that
    # cannot be rewound needs these, and it may forget every other prefix.
    forks: tuple[int, ...] = ()
    continues: bool = False


class StateSize(NamedTuple):
    """A `StateSize` gives the bytes that a state takes for one sequence."""

    per_token: int
    per_sequence: int  # whatever its length


@dataclass(frozen=True)
class StatePass(ABC):
    """A `StatePass` describes one forward pass to the states of all layers."""

    row_count: int  # the most sequences that have a state at a time. It is the same in all passes
    # For each window that layers have, the table of each sequence in the pass, with the pass's own tokens.
    tables: Mapping[int | None, Sequence[PageTable]]
    device: torch.device
    _results: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    @abstractmethod
    def sizes(self) -> list[int]:
        """How many of the pass's tokens each sequence has."""

    def pool(self, window: int | None) -> PagePool:
        """Return the pool of the layers that have this `window`."""
        return self.tables[window][0].pool

    def runs(self, window: int | None) -> Runs:
        """Return the slots that the pass's queries see in the layers that have this `window`."""
        return self.once(_runs, window)

    def once(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Return `function(self, *arguments)`, such as a mask, which is computed for the first layer only."""
        key = (function, arguments)
        if key not in self._results:
            self._results[key] = function(self, *arguments)
        return self._results[key]

    def on_device(self, numbers: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        """Copy numbers to the pass's device, without waiting for it."""
        return torch.tensor(numbers, dtype=dtype).to(self.device, non_blocking=True)


def _runs(step: StatePass, window: int | None) -> Runs:
    return Runs.of(step.tables[window], step.sizes)


@dataclass(frozen=True)
class Prefill(StatePass):
    """A `Prefill` is a pass over the tokens of `spans`, end to end."""

    spans: Sequence[Span]

    @property
    def sizes(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]


@dataclass(frozen=True)
class Decoding(StatePass):
    """A `Decoding` is a pass over one token of each running sequence."""

    rows: Sequence[int]  # of those sequences

    @property
    def sizes(self) -> list[int]:
        return [1] * len(self.rows)


class LayerState(ABC):
    """A `LayerState` holds what one layer knows of the earlier tokens of each sequence being generated.

    It allocates nothing before its first pass, so the planner can make one and ask for its `size`.
    """

    # Whether a span may start at any position of the span before. Otherwise it starts at 0 or at a fork.
    can_rewind: ClassVar[bool]
    mixed_shape: tuple[int, ...]  # of what a pass returns for one token, in the dtype of its first operand
    window: int | None = None  # the most tokens of a sequence that the state needs, if it holds tokens

    @abstractmethod
    def size(self, dtype: torch.dtype) -> StateSize:
        """Count the state's bytes, in a model that computes in `dtype`."""

    @abstractmethod
    def for_prompts(self, step: Prefill) -> BoundState:
        """Get ready for a pass over prompts, whose operands and mix are each [tokens, ...].

        Tensors that last for the whole pass are best made here, where they do not split the memory that the
        activations use.
        """

    @abstractmethod
    def for_decoding(self, step: Decoding) -> BoundState:
        """Get ready for a pass over a token of each running row, whose operands and mix are [rows, ...]."""


# A recurrence: advance(parts, *operands) returns the mix and the new parts. See `RecurrentState`.
Advance = Callable[..., tuple[Tensor, Sequence[Tensor]]]


class RecurrentState(LayerState):
    """A `RecurrentState` is a few fp32 tensors for each sequence, which start as zeros and do not grow.

    `shapes` are those of one sequence's parts, such as a matrix and a convolution's last inputs.
    `advance(parts, *operands)` is the layer's recurrence. It gets the parts, each [sequences, *shape], and
    the next tokens' operands, each [sequences, tokens, ...]. It returns the mix, [sequences, tokens,
    *mixed_shape], and the parts after those tokens. It must leave the parts that it was given as they are.

    Such a state cannot be rewound, so a prefix is shared by keeping a copy of the state at its end.
    """

    can_rewind = False

    def __init__(self, advance: Advance, shapes: Sequence[tuple[int, ...]], mixed_shape: tuple[int, ...]):
        self.mixed_shape = mixed_shape
        self._advance = advance
        self._shapes = shapes
        self._rows: list[Tensor] = []  # each part, [rows, *shape]
        self._at_fork: dict[int, list[Tensor]] = {}  # by the prefix's length: each part, [1, *shape]

    def size(self, dtype: torch.dtype) -> StateSize:
        return StateSize(per_token=0, per_sequence=torch.float32.itemsize * sum(map(math.prod, self._shapes)))

    def for_prompts(self, step: Prefill) -> BoundState:
        return partial(self._prefill, step)

    def for_decoding(self, step: Decoding) -> BoundState:
        return partial(self._decode, step, step.once(_running_rows))

    def _prefill(self, step: Prefill, *operands: Tensor) -> Tensor:
        by_span = zip(*(operand.split(step.sizes) for operand in operands), strict=True)
        mixed = [self._scan(step, span, own) for span, own in zip(step.spans, by_span, strict=True)]
        return torch.cat(mixed)

    def _decode(self, step: Decoding, rows: Tensor, *operands: Tensor) -> Tensor:
        """Advance all running rows by one token, in one call of the recurrence."""
        running = [part.index_select(0, rows) for part in self._all_rows(step)]
        mixed, advanced = self._advance(running, *(operand[:, None] for operand in operands))
        for part, value in zip(self._rows, advanced, strict=True):
            part.index_copy_(0, rows, value.float())
        return mixed[:, 0]

    def _scan(self, step: Prefill, span: Span, operands: Sequence[Tensor]) -> Tensor:
        """Run the recurrence over one span, pausing at each of its forks to keep the state there."""
        if span.continues:
            parts = [part[span.row, None].clone() for part in self._rows]
        else:
            parts = self._at_fork[span.start] if span.start else self._zeros(1, step.device)
            self._at_fork = {fork: self._at_fork[fork] for fork in span.forks if fork <= span.start}
        pauses = [fork for fork in span.forks if span.start < fork < span.stop]
        pieces = []
        for start, stop in pairwise([span.start, *pauses, span.stop]):
            own = slice(start - span.start, stop - span.start)
            mixed, advanced = self._advance(parts, *(operand[None, own] for operand in operands))
            pieces.append(mixed[0])
            # A part may be a view, which would keep all of the pass's operands alive.
            parts = [part.to(torch.float32, copy=True) for part in advanced]
            if stop in span.forks:
                self._at_fork[stop] = parts
        if span.row is not None:
            for rows, part in zip(self._all_rows(step), parts, strict=True):
                rows[span.row] = part[0]
        return torch.cat(pieces)

    def _all_rows(self, step: StatePass) -> list[Tensor]:
        if not self._rows:
            self._rows = self._zeros(step.row_count, step.device)
        return self._rows

    def _zeros(self, sequences: int, device: torch.device) -> list[Tensor]:
        return [torch.zeros(sequences, *shape, dtype=torch.float32, device=device) for shape in self._shapes]


def _running_rows(step: Decoding) -> Tensor:
    return step.on_device(np.array(step.rows))


def cached_batch(tokens: list[int], positions: list[int], targets: np.ndarray) -> MicroBatch:
    """Make the input of a pass over states, which gives logits for the tokens at the indexes `targets`.

    The states say which tokens see which, so the batch's paths mean nothing.
    """
    paths, _ = trace_paths([1], [0])
    unused = np.zeros_like(targets)  # the targets' labels and sequences
    columns = np.stack([targets, unused, unused])
    return make_batch(torch.tensor(tokens), torch.tensor(positions), paths, columns)
