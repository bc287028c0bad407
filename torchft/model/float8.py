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
    values: Tensor
    scales: Tensor  # fp32, [rows, 1]


def row_scales(x: Tensor) -> Tensor:
    """Find the scales, [rows, 1], that make each row's largest magnitude float8's."""
    return x.abs().amax(-1, keepdim=True).float().clamp_min(1e-30) / _LARGEST


def quantize(x: Tensor, scales: Tensor | None = None) -> Rows:
    scales = row_scales(x) if scales is None else scales
    return Rows((x / scales).clamp(-_LARGEST, _LARGEST).to(DTYPE).contiguous(), scales)


def _in_bf16(left: Tensor, right: Tensor) -> Tensor:
    return left.bfloat16() @ right.bfloat16()  # bf16 represents every float8 value exactly


def matmul(left: Rows, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor] = _in_bf16) -> Tensor:
    """`left @ right`. Scales are applied after the matmul, so a compiler can fuse them into the next op."""
    columns = quantize(right.T)
    return (multiply(left.values, columns.values.T) * left.scales * columns.scales.T).to(right.dtype)


class Linear(torch.autograd.Function):
    """`x @ weight.T`, with the result and the gradient of `x` from float8 matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(quantize(x), weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return matmul(quantize(grad), weight), None if x is None else grad.T @ x
