"""Matmuls that use the fastest backend for their device. None of them is differentiable."""

from contextlib import nullcontext

import torch
from torch import Tensor

from torchft.kernels import cpu
from torchft.model.float8 import Rows


def matmul(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Compute `left @ right`, plus `onto` if that is given. `onto` may be overwritten."""
    if torch.compiler.is_compiling():
        return add(onto, left @ right)
    if left.is_cpu and left.numel() * right.shape[1] >= cpu.MIN_MULTIPLICATIONS:
        if left.dtype == torch.float32 and cpu.PREFER_ONEDNN:
            return cpu.onednn_matmul(left, right, onto)
        if not cpu.has_native_matmul(left.dtype):
            return cpu.matmul_in_fp32(left, right, onto)
    return left @ right if onto is None else onto.addmm_(left, right)


def accumulate(left: Tensor, right: Tensor, onto: Tensor | None) -> Tensor:
    """Compute `matmul` for a large result and a small inner dimension, as an adapter's second matmul has.

    This never uses oneDNN, whose extra pass over the result would cost more than it gains.
    """
    if left.dtype != torch.float32 or torch.compiler.is_compiling():
        return matmul(left, right, onto)
    return left @ right if onto is None else onto.addmm_(left, right)


def add(onto: Tensor | None, x: Tensor) -> Tensor:
    """Compute `onto + x`, where None counts as zero. `onto` may be overwritten."""
    if onto is None:
        return x
    if not torch.compiler.is_compiling():
        return onto.add_(x)
    # Add in fp32. Otherwise Inductor turns this into an `addmm`, which copies `onto` and prevents fusion.
    return (onto.float() + x.float()).to(x.dtype)


def scaled_mm(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two float8 matrices, with no scales, on a GPU's float8 tensor cores. The result is in bf16."""
    one = torch.ones((), dtype=torch.float32, device=left.device)
    # A CPU with AMX would take a kernel of oneDNN's that is 400 times slower than torch's own.
    on_cpu = left.is_cpu and not torch.compiler.is_compiling()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None) if on_cpu else nullcontext():
        return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16)


def float8_matmul(left: Rows, right: Rows) -> Tensor:
    """Compute `left @ right.T` in bf16. A GPU's kernel applies the scales itself, which saves a pass."""
    if left.values.is_cpu:
        return (scaled_mm(left.values, right.values.T) * left.scales * right.scales.T).bfloat16()
    return torch._scaled_mm(
        left.values, right.values.T, left.scales, right.scales.T, out_dtype=torch.bfloat16
    )
