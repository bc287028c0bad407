"""The output layer and its cross-entropy, a chunk of rows at a time, in one pass over the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchft.kernels.compile import call_compiled
from torchft.kernels.matmul import accumulate, matmul
from torchft.model.batch import MicroBatch
from torchft.model.head import even_slices
from torchft.model.token_rows import TokenRows

_MIN_ROWS, _MAX_ROWS = 512, 8192


def chunk_rows(device_type: str, device_bytes: int, vocab_size: int) -> int:
    """How many rows of logits exist at once. In 16 bits they take up to 1/64 of the GPU's memory."""
    rows = _MIN_ROWS
    while device_type == "cuda" and rows < _MAX_ROWS and 2 * rows * vocab_size * 2 <= device_bytes / 64:
        rows *= 2
    return rows


def softmax_pass(logits: Tensor, factors: Tensor | None) -> Tensor:
    """Each row's log-sum-exp, in fp32. With `factors`, `logits` is overwritten with softmax * factor.

    Compiled, this is one kernel, and the fp32 values exist in its registers only.
    """
    values = logits.float()
    largest = values.amax(-1, keepdim=True)
    total = values.sub_(largest).exp_().sum(-1, keepdim=True)
    if factors is not None:
        logits.copy_(values.mul_(factors[:, None] / total))
    return (largest + total.log()).squeeze(1)


class _OutputLayer(NamedTuple):
    """This is the head's weight, and any `rows` that take the place of those at the indices `ids`."""

    weight: Tensor
    rows: Tensor | None
    ids: Tensor | None

    @classmethod
    def of(cls, weight: Tensor, tokens: TokenRows | None) -> "_OutputLayer":
        return cls(weight, tokens.rows, tokens.index) if tokens else cls(weight, None, None)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = matmul(hidden, self.weight.T)
        if self.rows is not None and self.ids is not None:
            logits.index_copy_(1, self.ids, hidden @ self.rows.T)
        return logits


@dataclass(frozen=True)
class FusedLoss:
    chunk_rows: int = _MIN_ROWS
    compiled: bool = False

    def loss_sum(
        self, hidden: Tensor, weight: Tensor, batch: MicroBatch, tokens: TokenRows | None = None
    ) -> Tensor:
        # _LossSum computes gradients in forward, without the loss scale, so in fp16 they would underflow.
        if torch.is_grad_enabled() and hidden.dtype != torch.float16:
            return _LossSum.apply(batch, self, hidden, *_OutputLayer.of(weight, tokens))
        return -(self.log_probs(hidden, weight, batch, tokens) * batch.target_weights).sum()

    def log_probs(
        self, hidden: Tensor, weight: Tensor, batch: MicroBatch, tokens: TokenRows | None = None
    ) -> Tensor:
        return _LogProbs.apply(batch, self, hidden, *_OutputLayer.of(weight, tokens))

    def forward(self, hidden: Tensor, layer: _OutputLayer, batch: MicroBatch) -> Tensor:
        """Each target's log-probability."""
        return torch.cat(
            [
                self._score(layer.logits(hidden[rows]), label_index, None)
                for rows, _, label_index in self._chunks(batch)
            ]
        )

    def forward_and_backward(
        self, hidden: Tensor, layer: _OutputLayer, batch: MicroBatch, grad: Tensor, weight_trains: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The log-probabilities and, from their gradient `grad`, those of `hidden`, the weight and rows."""
        # A logit's gradient = (sum of `grad` over the row's targets with that label) - softmax * (sum of
        # `grad` over all the row's targets).
        factors = -grad.new_zeros(len(hidden)).index_add_(0, batch.target_rows, grad)
        label_grad = torch.zeros_like(grad).index_add_(0, batch.first_duplicates, grad)[
            batch.first_duplicates
        ]
        row_factor = factors[batch.target_rows]
        log_probs, grad_hidden, grad_weight, grad_rows = [], [], None, None
        for rows, targets, label_index in self._chunks(batch):
            logits = layer.logits(hidden[rows])
            log_probs.append(self._score(logits, label_index, factors[rows].clone()))
            # The two terms nearly cancel at a likely label, so subtract them in fp32 before rounding.
            logits[label_index] = torch.addcmul(
                label_grad[targets], log_probs[-1].exp(), row_factor[targets]
            ).to(logits.dtype)
            if layer.rows is None or layer.ids is None:
                grad_hidden.append(matmul(logits, layer.weight))
            else:  # those tokens' columns came from the rows, and not from the weight
                own = logits.index_select(1, layer.ids)
                logits.index_fill_(1, layer.ids, 0)
                grad_hidden.append(matmul(logits, layer.weight).addmm_(own, layer.rows))
                grad_rows = accumulate(own.T, hidden[rows], grad_rows)
            if weight_trains:
                grad_weight = accumulate(logits.T, hidden[rows], grad_weight)
            del logits  # before the next chunk's are made
        return torch.cat(log_probs), torch.cat(grad_hidden), grad_weight, grad_rows

    def _chunks(self, batch: MicroBatch) -> Iterator[tuple[slice, slice, tuple[Tensor, Tensor]]]:
        """Each chunk's rows, its targets, and the (row, label) index of each target in its logits."""
        for rows in even_slices(len(batch.row_nodes), self.chunk_rows):
            targets = slice(*batch.row_offsets[[rows.start, rows.stop]].tolist())
            yield rows, targets, (batch.target_rows[targets] - rows.start, batch.target_labels[targets])

    def _score(self, logits: Tensor, label_index: tuple[Tensor, Tensor], factors: Tensor | None) -> Tensor:
        at_labels = logits[label_index]
        if self.compiled:
            lse = call_compiled(softmax_pass, logits, factors, varying=[logits, factors])
        else:
            lse = softmax_pass(logits, factors)
        return at_labels - lse[label_index[0]]


class _LogProbs(torch.autograd.Function):
    """Computes the logits again in backward."""

    @staticmethod
    def forward(ctx: Any, batch: MicroBatch, kernel: FusedLoss, hidden: Tensor, *layer: Any) -> Tensor:
        ctx.batch, ctx.kernel = batch, kernel
        ctx.save_for_backward(hidden, *layer)
        return kernel.forward(hidden, _OutputLayer(*layer), batch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *layer = ctx.saved_tensors
        _, *gradients = ctx.kernel.forward_and_backward(
            hidden, _OutputLayer(*layer), ctx.batch, grad, weight_trains=ctx.needs_input_grad[3]
        )
        return None, None, *gradients, None


class _LossSum(torch.autograd.Function):
    """Computes the logits once. Forward also computes the gradients, and backward only scales them."""

    @staticmethod
    def forward(ctx: Any, batch: MicroBatch, kernel: FusedLoss, hidden: Tensor, *layer: Any) -> Tensor:
        grad = -batch.target_weights
        log_probs, *ctx.gradients = kernel.forward_and_backward(
            hidden, _OutputLayer(*layer), batch, grad, weight_trains=ctx.needs_input_grad[3]
        )
        return (log_probs * grad).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so a second backward must fail
        return None, None, *(None if part is None else part.mul_(grad) for part in gradients), None
