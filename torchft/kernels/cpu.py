"""Matmuls for the CPUs on which torch's own is slow, and the rules that say which CPUs those are."""

import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_CPU_INFO = Path("/proc/cpuinfo")
# MKL, which torch.mm calls, is slower than oneDNN on AMD's processors with AVX-512. This is a fixed rule,
# not a benchmark, because the two round differently and a resumed run must be bit-identical.
PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
# Below this many multiplications, oneDNN's cost for each call and each new shape outweighs its speed.
MIN_MULTIPLICATIONS = 2**23
_TILE = 256


@cache
def has_native_matmul(dtype: torch.dtype) -> bool:
    """Tell whether the CPU multiplies `dtype` natively. If not, fp32 is 5 to 100 times faster."""
    if dtype.itemsize > 2:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def onednn_matmul(left: Tensor, right: Tensor, onto: Tensor | None) -> Tensor:
    """Compute `left @ right` in fp32 with oneDNN, and add it to `onto` in place if that is given."""
    _limit_kernel_caches()
    # oneDNN needs a copy of a transposed left operand, so it is given the smaller of the two.
    if not left.is_contiguous() and len(left) > right.shape[1]:
        result = onednn_matmul(right.T, left.T, None).T
    else:
        result = torch.ops.mkldnn._linear_pointwise(_contiguous(left), right.T, None, "none", [], "")
    return _contiguous(result) if onto is None else onto.add_(result)


def matmul_in_fp32(left: Tensor, right: Tensor, onto: Tensor | None) -> Tensor:
    """Compute `left @ right` of 16-bit matrices in fp32, and add it to `onto` in place if that is given.

    It works tile by tile, so that the fp32 copies stay small. Each tile of the result is rounded once.
    """
    result = left.new_zeros(len(left), right.shape[1]) if onto is None else onto
    for rows, result_rows in zip(left.split(_TILE), result.split(_TILE), strict=True):
        for columns, result_tile in zip(right.split(_TILE, 1), result_rows.split(_TILE, 1), strict=True):
            total = result_tile.float()
            for left_tile, right_tile in zip(rows.split(_TILE, 1), columns.split(_TILE), strict=True):
                total.addmm_(left_tile.float(), right_tile.float())
            result_tile.copy_(total)
    return result


@cache
def _limit_kernel_caches() -> None:
    """Make oneDNN cache few kernels. It keeps 1,024 of 0.6 MB, though each micro-batch has new shapes."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def _contiguous(matrix: Tensor) -> Tensor:
    """Compute `matrix.contiguous()` on all threads. torch transposes a 2-D tensor on only one."""
    return matrix[None].contiguous()[0]
