"""Matmuls that use the fastest backend for their device. None of them is differentiable."""

import os
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from torchft.model.float8 import Rows

_CPU_INFO = Path("/proc/cpuinfo")
# MKL, which torch.mm calls, is slower than oneDNN on AMD's processors with AVX-512. This is a fixed rule,
# not a benchmark, because the two round differently and a resumed run must be bit-identical.
_PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
# Below this many multiplications, oneDNN's cost for each call and each new shape outweighs its speed.
_MIN_MULTIPLICATIONS = 2**23
_TILE = 256


@cache
def _limit_kernel_caches() -> None:
    """oneDNN caches 1,024 kernels of 0.6 MB by default, though shapes change with every micro-batch."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


@cache
def _cpu_supports(dtype: torch.dtype) -> bool:
    """Whether the CPU has native `dtype` matmuls. Without them torch is 5 to 100 times slower than fp32."""
    if dtype.itemsize > 2:
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )


def _copy(x: Tensor) -> Tensor:
    """`x.contiguous()`, on all threads: torch transposes a matrix on one."""
    return x[None].contiguous()[0]


def matmul(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """left @ right, plus `onto`, which may be overwritten."""
    if torch.compiler.is_compiling():
        return add(onto, left @ right)
    if left.is_cpu and left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS:
        if left.dtype == torch.float32 and _PREFER_ONEDNN:
            return _onednn(left, right, onto)
        if not _cpu_supports(left.dtype):
            return _in_fp32(left, right, onto)
    return left @ right if onto is None else onto.addmm_(left, right)


def accumulate(left: Tensor, right: Tensor, onto: Tensor | None) -> Tensor:
    """`matmul` for a large output and a small inner dimension, where oneDNN's extra pass is too slow."""
    if left.dtype != torch.float32 or torch.compiler.is_compiling():
        return matmul(left, right, onto)
    return left @ right if onto is None else onto.addmm_(left, right)


def add(onto: Tensor | None, x: Tensor) -> Tensor:
    """x, plus `onto`, which may be overwritten."""
    if onto is None:
        return x
    if not torch.compiler.is_compiling():
        return onto.add_(x)
    # Add in fp32. Otherwise Inductor turns this into an `addmm`, which copies `onto` and prevents fusion.
    return (onto.float() + x.float()).to(x.dtype)


def scaled_mm(left: Tensor, right: Tensor) -> Tensor:
    """The matmul of two float8 matrices on the GPU's float8 tensor cores, with a bf16 output."""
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


def _onednn(left: Tensor, right: Tensor, onto: Tensor | None) -> Tensor:
    _limit_kernel_caches()
    # oneDNN needs a copy of a transposed left operand, so it is given the smaller of the two.
    if not left.is_contiguous() and len(left) > right.shape[1]:
        result = _onednn(right.T, left.T, None).T
    else:
        result = torch.ops.mkldnn._linear_pointwise(_copy(left), right.T, None, "none", [], "")
    return _copy(result) if onto is None else onto.add_(result)


def _in_fp32(left: Tensor, right: Tensor, onto: Tensor | None) -> Tensor:
    """A 16-bit matmul computed in fp32, tile by tile so that the fp32 copies stay small."""
    result = left.new_zeros(len(left), right.shape[1]) if onto is None else onto
    for rows, result_rows in zip(left.split(_TILE), result.split(_TILE), strict=True):
        for columns, tile in zip(right.split(_TILE, 1), result_rows.split(_TILE, 1), strict=True):
            total = tile.float()
            for a, b in zip(rows.split(_TILE, 1), columns.split(_TILE), strict=True):
                total.addmm_(a.float(), b.float())
            tile.copy_(total)
    return result
