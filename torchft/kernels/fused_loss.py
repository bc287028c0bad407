"""The output layer and its cross-entropy, a chunk of rows at a time, in one pass over the logits.

A row is a node that predicts something. It has several targets where sequences share it. For a target t with
the label y and the row r:

    logits[r] = hidden[r] @ weight.T                       [vocabulary]
    log_prob[t] = logits[r, y] - logsumexp(logits[r])

If g[t] is the gradient of log_prob[t], then that of logits[r, v] is

    (the sum of g over r's targets whose label is v) - softmax(logits[r])[v] * (the sum of g over r's targets)

Under a soft cap, logits are capped first, and each one's gradient is then multiplied by the cap's slope.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchft.kernels.compile import call_compiled
from torchft.kernels.matmul import accumulate, matmul
from torchft.model.batch import MicroBatch
from torchft.model.head import even_slices, soft_cap
from torchft.model.token_rows import TokenRows

_MIN_ROWS = 512
_MAX_ROWS = 8192
_LOGITS_SHARE = 1 / 64  # of a GPU's memory


def chunk_rows(device_type: str, device_bytes: int, vocab_size: int) -> int:
    """Choose how many rows of logits exist at once. On a GPU it grows with the memory, by doubling."""
    rows = _MIN_ROWS
    if device_type != "cuda":
        return rows
    row_bytes = vocab_size * torch.bfloat16.itemsize
    while rows < _MAX_ROWS and 2 * rows * row_bytes <= _LOGITS_SHARE * device_bytes:
        rows *= 2
    return rows


def softmax_pass(logits: Tensor, factors: Tensor | None, cap: Tensor | None = None) -> Tensor:
    """Return the fp32 log-sum-exp of each row of `logits`, [rows, vocabulary].

    With `factors`, [rows], each row of `logits` is also overwritten with its softmax times its factor.
    With a `cap`, both are those of the capped logits, and the second is also multiplied by the cap's slope.
    Compiled, this is one kernel, and the fp32 values exist in its registers only.
    """
    values = logits.float()
    slopes = None
    if cap is not None:
        values.div_(cap).tanh_()
        slopes = None if factors is None else _slope(values)
        values.mul_(cap)
    largest = values.amax(-1, keepdim=True)
    total = values.sub_(largest).exp_().sum(-1, keepdim=True)
    if factors is not None:
        values.mul_(factors[:, None] / total)
        logits.copy_(values if slopes is None else values.mul_(slopes))
    return (largest + total.log()).squeeze(1)


def _slope(tanh: Tensor) -> Tensor:
    """Compute the soft cap's derivative, 1 - tanh^2, from the values of tanh(logits / cap)."""
    return tanh.square().neg_().add_(1)


class _OutputLayer(NamedTuple):
    """The head's weight, and any trained `rows` that take the place of those at the indices `ids`."""

    weight: Tensor
    rows: Tensor | None
    ids: Tensor | None
    cap: Tensor | None  # the soft cap. As a tensor, it lets one compiled graph serve every temperature

    @classmethod
    def of(cls, weight: Tensor, tokens: TokenRows | None, softcap: float | None) -> "_OutputLayer":
        cap = None if softcap is None else weight.new_full((), softcap, dtype=torch.float32)
        return cls(weight, tokens.rows, tokens.index, cap) if tokens else cls(weight, None, None, cap)

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn hidden states, [rows, dim], into logits that are not yet capped, [rows, vocabulary]."""
        logits = matmul(hidden, self.weight.T)
        if self.rows is not None and self.ids is not None:
            logits.index_copy_(1, self.ids, hidden @ self.rows.T)
        return logits


@dataclass(frozen=True)
class FusedLoss:
    """The loss kernel: `Head`'s `loss_sum` and `log_probs`, with a hand-written backward."""

    chunk_rows: int = _MIN_ROWS
    compiled: bool = False

    def loss_sum(
        self,
        hidden: Tensor,
        weight: Tensor,
        batch: MicroBatch,
        tokens: TokenRows | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Sum the targets' cross-entropies, each times its weight. `hidden` is [rows, dim]."""
        # _LossSum computes gradients in forward, without the loss scale, so in fp16 they would underflow.
        if torch.is_grad_enabled() and hidden.dtype != torch.float16:
            return _LossSum.apply(batch, self, hidden, *_OutputLayer.of(weight, tokens, softcap))
        return -(self.log_probs(hidden, weight, batch, tokens, softcap) * batch.target_weights).sum()

    def log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        batch: MicroBatch,
        tokens: TokenRows | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Compute each target's log-probability, [targets] in fp32, from `hidden`, [rows, dim]."""
        return _LogProbs.apply(batch, self, hidden, *_OutputLayer.of(weight, tokens, softcap))

    def forward(self, hidden: Tensor, layer: _OutputLayer, batch: MicroBatch) -> Tensor:
        """Compute each target's log-probability, outside autograd."""
        return torch.cat(
            [
                self._score(layer.logits(hidden[rows]), label_index, None, layer.cap)
                for rows, _, label_index in self._chunks(batch)
            ]
        )

    def forward_and_backward(
        self, hidden: Tensor, layer: _OutputLayer, batch: MicroBatch, grad: Tensor, weight_trains: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Compute the log-probabilities and, given their gradient `grad`, the gradients of the inputs.

        Returns the log-probabilities, and the gradients of `hidden`, of the weight and of the trained rows. A
        row of `hidden` is a token that predicts something, and has several targets if sequences share it. The
        trained rows, `layer.rows`, are other ones: they stand in for a few tokens' rows of a frozen output
        layer.
        """
        # The two sums of the module's formula. `factors`, [rows], multiplies the softmax.
        factors = -grad.new_zeros(len(hidden)).index_add_(0, batch.target_rows, grad)
        by_label = torch.zeros_like(grad).index_add_(0, batch.first_duplicates, grad)
        label_grad = by_label[batch.first_duplicates]  # [targets]
        row_factor = factors[batch.target_rows]  # [targets]

        log_probs = []
        grad_hidden = []
        grad_weight: Tensor | None = None
        grad_rows: Tensor | None = None
        for rows, targets, label_index in self._chunks(batch):
            logits = layer.logits(hidden[rows])  # [chunk, vocabulary]. From here on it becomes its gradient
            slopes = None if layer.cap is None else _slope((logits[label_index].float() / layer.cap).tanh_())
            log_probs.append(self._score(logits, label_index, factors[rows].clone(), layer.cap))
            # The two terms nearly cancel at a likely label, so subtract them in fp32 before rounding.
            at_labels = torch.addcmul(label_grad[targets], log_probs[-1].exp(), row_factor[targets])
            logits[label_index] = (at_labels if slopes is None else at_labels * slopes).to(logits.dtype)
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
        """Yield each chunk's rows, its targets, and the (row, label) index of each target in its logits."""
        for rows in even_slices(len(batch.row_nodes), self.chunk_rows):
            targets = slice(*batch.row_offsets[[rows.start, rows.stop]].tolist())
            yield rows, targets, (batch.target_rows[targets] - rows.start, batch.target_labels[targets])

    def _score(
        self, logits: Tensor, label_index: tuple[Tensor, Tensor], factors: Tensor | None, cap: Tensor | None
    ) -> Tensor:
        """Compute the log-probabilities of a chunk's targets, which are at `label_index` in `logits`.

        With `factors`, [rows], each row of `logits` is overwritten with its softmax times its factor, for
        backward.
        """
        at_labels = logits[label_index]
        if cap is not None:
            at_labels = soft_cap(at_labels.float(), cap)
        if self.compiled:
            lse = call_compiled(softmax_pass, logits, factors, cap, varying=[logits, factors])
        else:
            lse = softmax_pass(logits, factors, cap)
        return at_labels - lse[label_index[0]]


_WEIGHT = 3  # the head's weight's place among the arguments of the two functions below


class _LogProbs(torch.autograd.Function):
    """The targets' log-probabilities. Backward computes the logits again, so none are kept."""

    @staticmethod
    def forward(ctx: Any, batch: MicroBatch, kernel: FusedLoss, hidden: Tensor, *layer: Any) -> Tensor:
        """Compute each target's log-probability from `hidden` and the output `layer`, and save no logits."""
        ctx.batch = batch
        ctx.kernel = kernel
        ctx.save_for_backward(hidden, *layer)
        return kernel.forward(hidden, _OutputLayer(*layer), batch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the logits again, a chunk at a time, for the gradients of `hidden` and the output layer."""
        hidden, *layer = ctx.saved_tensors
        _, *gradients = ctx.kernel.forward_and_backward(
            hidden, _OutputLayer(*layer), ctx.batch, grad, weight_trains=ctx.needs_input_grad[_WEIGHT]
        )
        return None, None, *gradients, None, None


class _LossSum(torch.autograd.Function):
    """The summed loss, whose logits are computed once: forward finds the gradients, and backward scales."""

    @staticmethod
    def forward(ctx: Any, batch: MicroBatch, kernel: FusedLoss, hidden: Tensor, *layer: Any) -> Tensor:
        """Return the weighted sum of the cross-entropies, and find its gradients while the logits exist."""
        grad = -batch.target_weights
        log_probs, *ctx.gradients = kernel.forward_and_backward(
            hidden, _OutputLayer(*layer), batch, grad, weight_trains=ctx.needs_input_grad[_WEIGHT]
        )
        return (log_probs * grad).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so a second backward must fail
        return None, None, *(None if part is None else part.mul_(grad) for part in gradients), None, None
