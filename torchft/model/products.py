"""Large matrix products, by the faster of the CPU's two libraries."""

from pathlib import Path

import torch
from torch import Tensor

_CPU_INFO = Path("/proc/cpuinfo")
# MKL, which torch.mm calls, is slower than oneDNN on AMD's processors. A fixed rule and not a timing,
# because the two round differently and a resumed run must repeat every bit.
_PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available() and _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()
)
# Below this, oneDNN's cost for each call and each new shape outweighs its speed.
_SMALLEST_SIDE = 96


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _PREFER_ONEDNN
        and not torch.compiler.is_compiling()
        and left.is_cpu
        and left.dtype == torch.float32
        and min(*left.shape, right.shape[1]) >= _SMALLEST_SIDE
    )


def product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """left @ right, plus `onto`, which may be overwritten. Not differentiable."""
    if not _suits_onednn(left, right):
        return left @ right if onto is None else onto.addmm_(left, right)
    result = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return result if onto is None else onto.add_(result)
