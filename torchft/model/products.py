"""Large matrix products, by the faster of the CPU's two libraries."""

import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_CPU_INFO = Path("/proc/cpuinfo")
# MKL, which torch.mm calls, is slower than oneDNN on AMD's processors. A fixed rule and not a timing,
# because the two round differently and a resumed run must repeat every bit.
_PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available() and _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()
)
# Below this many multiplications, oneDNN's cost for each call and each new shape outweighs its speed.
_SMALLEST = 2**23


def _is_cpu_fp32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


@cache
def _limit_kernel_caches() -> None:
    """By default 1,024 kernels of 0.6 MB stay, though each micro-batch has shapes of its own."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def _copy(x: Tensor) -> Tensor:
    """`x.contiguous()`, on all threads: torch transposes a matrix on one."""
    return x[None].contiguous()[0]


def product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """left @ right, plus `onto`, which is overwritten. Not differentiable."""
    if not (_PREFER_ONEDNN and _is_cpu_fp32(left) and left.numel() * right.shape[1] >= _SMALLEST):
        return left @ right if onto is None else onto.addmm_(left, right)
    _limit_kernel_caches()
    # oneDNN needs a copy of a transposed left side, so it is given the smaller of the two.
    if not left.is_contiguous() and len(left) > right.shape[1]:
        result = product(right.T, left.T).T
    else:
        result = torch.ops.mkldnn._linear_pointwise(_copy(left), right.T, None, "none", [], "")
    return _copy(result) if onto is None else onto.add_(result)


def adapted_product(
    x: Tensor, weight: Tensor, low: Tensor, down: Tensor, up: Tensor, scale: float, onto: Tensor | None = None
) -> Tensor:
    """x @ (weight + scale * down @ up), plus `onto`, where `low` is scale * x @ down."""
    # A thin product costs one pass over its result, so it is added to the weight if that is the smaller.
    # Not in 16 bits, where a small update would be lost in the weight's rounding.
    if _is_cpu_fp32(x) and len(x) > 1.5 * len(weight):
        if weight.is_contiguous():
            return product(x, torch.addmm(weight, down, up, alpha=scale), onto)
        return product(x, torch.addmm(weight.T, up.T, down.T, alpha=scale).T, onto)
    return product(x, weight, onto).addmm_(low, up)
