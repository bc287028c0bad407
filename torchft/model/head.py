"""The output layer, applied to a chunk of rows at a time so that whole logits never exist."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchft.model.batch import MicroBatch
from torchft.model.products import product


def chunk_rows(device_type: str) -> int:
    """The most rows of logits that exist at once: enough to keep the device's products efficient."""
    return 512 if device_type == "cpu" else 1024


def _even_slices(count: int, device_type: str) -> list[slice]:
    chunks = max(-(-count // chunk_rows(device_type)), 1)
    return [slice(count * i // chunks, count * (i + 1) // chunks) for i in range(chunks)]


class Head:
    """What an objective is given: the final hidden states of a micro-batch, and ways to score its targets."""

    def __init__(self, hidden: Tensor, weight: Tensor, batch: MicroBatch):
        self._hidden, self._weight, self._batch = hidden, weight, batch

    def logits(self) -> Tensor:
        """All of them at once, [targets, vocabulary] in fp32: the plain form of what follows."""
        return self._logits(slice(None))

    def _logits(self, targets: slice) -> Tensor:
        return F.linear(self._hidden.index_select(0, self._batch.target_rows[targets]), self._weight).float()

    def loss_sum(self) -> Tensor:
        """The cross-entropy of each target, times its weight, summed."""
        # Gradients made during forward cannot know the loss scale, without which fp16 ones underflow.
        if torch.is_grad_enabled() and self._hidden.dtype != torch.float16:
            return _LossSum.apply(self._hidden, self._weight, self._batch)
        return -(self.log_probs() * self._batch.target_weights).sum()

    def log_probs(self) -> Tensor:
        """The log-probability of each target's label, in fp32."""
        return _LogProbs.apply(self._hidden, self._weight, self._batch)

    def sum_over_logits(self, score: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """`score(logits, targets)` gives a number for each of a slice of the targets. Their weighted sum."""

        def chunk_sum(targets: slice) -> Tensor:
            return (score(self._logits(targets), targets) * self._batch.target_weights[targets]).sum()

        chunks = _even_slices(len(self._batch.target_rows), self._hidden.device.type)
        return torch.stack([checkpoint(chunk_sum, targets, use_reentrant=False) for targets in chunks]).sum()


class _Chunk:
    """The log-probabilities of some rows, and the targets that those rows predict."""

    def __init__(self, hidden: Tensor, weight: Tensor, batch: MicroBatch, rows: slice):
        self.hidden, self.weight, self.rows = hidden[rows], weight, rows
        self.targets = slice(*batch.row_bounds[[rows.start, rows.stop]].tolist())
        self.cells = (batch.target_rows[self.targets] - rows.start, batch.target_labels[self.targets])
        logits = product(self.hidden, weight.T).float()
        self.table = torch.log_softmax(logits, -1, out=logits)

    def log_probs(self) -> Tensor:
        return self.table[self.cells]

    def backward(self, grad: Tensor, grad_hidden: Tensor, grad_weight: Tensor | None) -> None:
        """Add to the two gradients, given that of `log_probs`. This uses the table up."""
        row_grad = grad.new_zeros(len(self.hidden)).index_add_(0, self.cells[0], grad)
        grad_logits = self.table.exp_().mul_(-row_grad[:, None])
        grad_logits.view(-1).index_add_(0, self.cells[0] * len(self.weight) + self.cells[1], grad)
        grad_logits = grad_logits.to(self.weight.dtype)
        grad_hidden[self.rows] = product(grad_logits, self.weight)
        if grad_weight is not None:
            grad_weight.addmm_(grad_logits.T, self.hidden)


def _chunks(hidden: Tensor, weight: Tensor, batch: MicroBatch) -> Iterator[_Chunk]:
    for rows in _even_slices(len(hidden), hidden.device.type):
        chunk = _Chunk(hidden, weight, batch, rows)
        yield chunk
        del chunk.table  # before the next one is made


def _empty_gradients(ctx: Any, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    return torch.empty_like(hidden), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None


class _LogProbs(torch.autograd.Function):
    """Computes the logits again in backward."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, batch: MicroBatch) -> Tensor:
        ctx.batch = batch
        ctx.save_for_backward(hidden, weight)
        return torch.cat([chunk.log_probs() for chunk in _chunks(hidden, weight, batch)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        gradients = _empty_gradients(ctx, hidden, weight)
        for chunk in _chunks(hidden, weight, ctx.batch):
            chunk.backward(grad[chunk.targets], *gradients)
        return *gradients, None


class _LossSum(torch.autograd.Function):
    """Computes the logits once: a sum's gradients are known in forward, up to one factor."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, batch: MicroBatch) -> Tensor:
        ctx.gradients = _empty_gradients(ctx, hidden, weight)
        total = hidden.new_zeros((), dtype=torch.float32)
        for chunk in _chunks(hidden, weight, batch):
            factors = -batch.target_weights[chunk.targets]
            total += (chunk.log_probs() * factors).sum()
            chunk.backward(factors, *ctx.gradients)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so a second backward must fail
        return *(None if part is None else part.mul_(grad) for part in gradients), None
