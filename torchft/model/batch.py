"""What the model takes: flat tokens, their paths, and what to predict."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchft.model.movable import Movable
from torchft.model.paths import Paths, trace_paths


@dataclass(frozen=True)
class MicroBatch(Movable):
    """A node is a token at a position, computed once for all the sequences that pass through it.

    A target is a (node, label, sequence) triple: a shared node may predict several labels.
    Targets are ordered by node, so each sequence's come in order but may be mixed with another's.
    """

    tokens: Tensor
    positions: Tensor
    paths: Paths
    target_nodes: Tensor
    target_labels: Tensor
    target_sequences: Tensor  # numbered in the order of the examples, then of each one's sequences
    target_weights: Tensor  # 1, or 0 in a filler
    # A row is a node that has targets. Only rows go through the end of the last block and the head.
    row_nodes: Tensor
    target_rows: Tensor
    row_bounds: np.ndarray  # each row's first target, and the target count; stays on the host
    example_ids: tuple[int, ...] = ()
    sequences: int = 1
    spared_nodes: int = 0  # how many more there would be without sharing
    seed: int = 0  # of the dropout masks

    @property
    def nodes(self) -> int:
        return len(self.tokens)


def plain_batch(tokens: Tensor, first_position: int = 0, first_target: int = 0) -> MicroBatch:
    """One sequence, for its logits from `first_target` on. The labels mean nothing."""
    length = len(tokens)
    rows = torch.arange(first_target, length)
    return MicroBatch(
        tokens=tokens,
        positions=torch.arange(first_position, first_position + length),
        paths=trace_paths([length], [0])[0],
        target_nodes=rows,
        target_labels=torch.zeros_like(rows),
        target_sequences=torch.zeros_like(rows),
        target_weights=torch.zeros(len(rows)),
        row_nodes=rows,
        target_rows=torch.arange(len(rows)),
        row_bounds=np.arange(len(rows) + 1),
    )
