"""The output layer, applied to a chunk of targets at a time so that the full logits never exist."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchft.model.batch import MicroBatch
from torchft.model.token_rows import TokenRows, rows_of

CHUNK_TARGETS = {"cpu": 512, "cuda": 1024}

Matmul = Callable[[Tensor, Tensor], Tensor]


def even_slices(count: int, longest: int) -> list[slice]:
    """Cut `count` items into as few slices of at most `longest` as will do, of nearly equal sizes."""
    chunks = max(math.ceil(count / longest), 1)
    return [slice(count * i // chunks, count * (i + 1) // chunks) for i in range(chunks)]


def soft_cap(logits: Tensor, cap: Tensor | float | None) -> Tensor:
    """Squeeze `logits` smoothly into the range from -cap to cap. Without a cap they stay as they are."""
    return logits if cap is None else (logits / cap).tanh_() * cap


class LossKernel(Protocol):
    """A faster form of `Head`'s methods of the same names, from the hidden states and the head's weight.

    `tokens` are rows that take the place of some in `weight`, and `softcap` is the cap of `soft_cap`.
    """

    def loss_sum(
        self,
        hidden: Tensor,
        weight: Tensor,
        batch: MicroBatch,
        tokens: TokenRows | None,
        softcap: float | None,
    ) -> Tensor: ...

    def log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        batch: MicroBatch,
        tokens: TokenRows | None,
        softcap: float | None,
    ) -> Tensor: ...


class Head:
    """What an objective is given: the final hidden states of a micro-batch, and ways to score its targets."""

    def __init__(
        self,
        hidden: Tensor,
        lm_head: nn.Linear,
        batch: MicroBatch,
        kernel: LossKernel | None,
        softcap: float | None = None,
    ):
        self._hidden = hidden  # [rows, dim]
        self._lm_head = lm_head
        self._batch = batch
        self._kernel = kernel
        self._softcap = softcap  # which every method applies to its logits

    @property
    def hidden(self) -> Tensor:
        """The final hidden state that predicts each target, [targets, width] in fp32."""
        return self._hidden.index_select(0, self._batch.target_rows).float()

    def logits(self, matmul: Matmul | None = None) -> Tensor:
        """Compute the logits of all targets at once, [targets, vocabulary] in fp32.

        `matmul` is a faster way to multiply by the output layer's weight. It is used only if there is a loss
        kernel, which shows that the layer is plain and has no hooks. `tokens` are any trained rows that
        replace some of a frozen weight's.
        """
        if matmul and self._kernel:
            hidden = self._hidden.index_select(0, self._batch.target_rows)
            tokens = rows_of(self._lm_head)
            logits = matmul(hidden, self._lm_head.weight.T)
            logits = tokens.score(hidden, logits) if tokens else logits
            return soft_cap(logits.float(), self._softcap)
        return self.logits_of(slice(None))

    def loss_sum(self) -> Tensor:
        """Sum the targets' cross-entropies, each times its weight."""
        if self._kernel:
            return self._kernel.loss_sum(
                self._hidden, self._lm_head.weight, self._batch, rows_of(self._lm_head), self._softcap
            )
        return -(self.log_probs() * self._batch.target_weights).sum()

    def log_probs(self, temperature: float = 1.0) -> Tensor:
        """Compute each label's log-probability, [targets] in fp32, from logits divided by `temperature`."""

        def cooled(x: Tensor) -> Tensor:
            return x if temperature == 1 else x / temperature

        if self._kernel:  # the output layer is then linear, so its input may be divided in its place
            tokens = rows_of(self._lm_head)
            cap = self._softcap and self._softcap / temperature  # soft_cap(z, c) / t = soft_cap(z / t, c / t)
            return self._kernel.log_probs(
                cooled(self._hidden), self._lm_head.weight, self._batch, tokens, cap
            )
        labels = self._batch.target_labels
        return -self._scores(
            lambda logits, targets: F.cross_entropy(cooled(logits), labels[targets], reduction="none")
        )

    def sum_over_logits(self, score: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Sum `score(logits, targets)`, which gives a number for each row of `logits`, with the weights.

        `targets` is not a tensor of labels. It is a Python slice of the micro-batch's targets, so the
        labels of these rows are `batch.target_labels[targets]`.
        """
        weights = self._batch.target_weights
        return self._scores(lambda logits, targets: score(logits, targets) * weights[targets]).sum()

    def logits_of(self, targets: slice) -> Tensor:
        """Compute the logits of a slice of the targets, such as `sum_over_logits` gives."""
        logits = self._lm_head(self._hidden.index_select(0, self._batch.target_rows[targets]))
        return soft_cap(logits.float(), self._softcap)

    def _scores(self, score: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Apply `score` to each chunk's logits, giving [targets]. Backward computes the logits again."""

        def of_chunk(targets: slice) -> Tensor:
            return score(self.logits_of(targets), targets)

        chunks = even_slices(
            len(self._batch.target_rows), CHUNK_TARGETS["cpu" if self._hidden.is_cpu else "cuda"]
        )
        return torch.cat([checkpoint(of_chunk, targets, use_reentrant=False) for targets in chunks])
