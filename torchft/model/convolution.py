"""A short causal convolution along the paths of a prefix tree, with weights of its own for each channel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchft.model.batch import Paths


class CausalConvolution(nn.Module):
    """A layer that gives each token a weighted sum of its own input and the `reach` inputs before it.

    Before a sequence's first token, the inputs are zeros.
    """

    def __init__(self, channels: int, taps: int):
        super().__init__()
        self.reach = taps - 1
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))  # as a depthwise `nn.Conv1d` has it
        nn.init.uniform_(self.weight, -(taps**-0.5), taps**-0.5)

    def forward(self, x: Tensor, paths: Paths) -> Tensor:
        """Convolve each path of a prefix tree. `x` and the result are [nodes, channels].

        Each segment is put behind the inputs that come before it, and all are convolved as one sequence.
        """
        lengths = [segment.stop - segment.start for segment in paths.segments]
        segments = x.split(lengths)
        zeros = x.new_zeros(self.reach, x.shape[1])
        histories: list[Tensor] = []  # for each segment, the `reach` inputs before it
        after: dict[int | None, Tensor] = {None: zeros}  # the last `reach` inputs of each parent's path
        for parent in paths.parents:
            if parent is not None and parent not in after:
                # A parent that is shorter than the reach passes on some of its own history.
                own = segments[parent][max(lengths[parent] - self.reach, 0) :]
                after[parent] = torch.cat([histories[parent][len(own) :], own])
            histories.append(after[parent])
        convolved = self.after_history(torch.cat(_interleave(histories, segments)))
        if len(segments) == 1:
            return convolved
        # The results at the histories between the segments mean nothing.
        sizes = _interleave([self.reach] * len(lengths), lengths)[1:]
        return torch.cat(convolved.split(sizes)[::2])

    def after_history(self, x: Tensor) -> Tensor:
        """Convolve all but the first `reach` tokens: [reach + tokens, ..., channels] -> [tokens, ...]."""
        return _SlidingSum.apply(x, self.weight[:, 0].T.float().contiguous())


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


class _SlidingSum(torch.autograd.Function):
    """The autograd node of `y[t] = the sum over taps of weights[tap] * x[t + tap]`, summed in fp32.

    `F.conv1d` wants the tokens last, and on a GPU it plans anew for each number of tokens.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        """Convolve `x`, [tokens + taps - 1, channels], with `weights`, [taps, channels]."""
        _, weights_train = ctx.needs_input_grad
        ctx.save_for_backward(x if weights_train else None, weights)
        tokens = len(x) - len(weights) + 1
        y = x[:tokens] * weights[0]
        for tap in range(1, len(weights)):
            y.addcmul_(x[tap : tap + tokens], weights[tap])
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """Compute the gradient of `x`, and that of the weights if they train."""
        x, weights = ctx.saved_tensors
        windows = [slice(tap, tap + len(grad)) for tap in range(len(weights))]
        grad_weights = None
        if x is not None:
            grad_weights = torch.stack([(grad * x[rows]).sum(0, dtype=torch.float32) for rows in windows])
        grad_x = weights.new_zeros(windows[-1].stop, grad.shape[1])
        for rows, weight in zip(windows, weights, strict=True):
            grad_x[rows].addcmul_(grad, weight)
        return grad_x.to(grad.dtype), grad_weights
