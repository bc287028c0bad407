"""Float8 matmuls with row-wise scaling.

Each row of the left operand and each column of the right has its own scale, so a token's result does not
depend on which tokens share its micro-batch. The weight gradient sums over tokens and cannot be scaled that
way, so it stays in bf16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPE = torch.float8_e4m3fn
ALIGNMENT = 16  # a GPU's float8 kernels need a weight's dimensions to be multiples of this
_LARGEST = torch.finfo(DTYPE).max


class Rows(NamedTuple):
    """A matrix in float8, with a scale for each row. It stands for `values * scales`."""

    values: Tensor  # float8, [rows, columns]
    scales: Tensor  # fp32, [rows, 1]


def row_scales(x: Tensor) -> Tensor:
    """Find the scales, [rows, 1], that make each row's largest magnitude float8's."""
    return x.abs().amax(-1, keepdim=True).float().clamp_min(1e-30) / _LARGEST


def quantize(x: Tensor, scales: Tensor | None = None) -> Rows:
    """Round a matrix to float8, after dividing each row by its scale. The default is `row_scales(x)`."""
    scales = row_scales(x) if scales is None else scales
    return Rows((x / scales).clamp(-_LARGEST, _LARGEST).to(DTYPE).contiguous(), scales)


def _in_bf16(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two float8 matrices on any device. bf16 represents every float8 value exactly."""
    return left.bfloat16() @ right.bfloat16()


def matmul(left: Rows, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor] = _in_bf16) -> Tensor:
    """Compute `left @ right` in float8. `right` is rounded here, with a scale for each of its columns.

    `multiply` takes the two unscaled float8 matrices. The scales are applied after it, so that a compiler can
    fuse them into the next operator.
    """
    columns = quantize(right.T)
    return (multiply(left.values, columns.values.T) * left.scales * columns.scales.T).to(right.dtype)


class Linear(torch.autograd.Function):
    """Computes `x @ weight.T`. The result and the gradient of `x` come from float8 matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        _, weight_needs_grad = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_grad else None, weight)
        return matmul(quantize(x), weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = matmul(quantize(grad), weight)
        grad_weight = None if x is None else grad.T @ x
        return grad_x, grad_weight
