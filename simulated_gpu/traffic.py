"""Lists the kernels that a block of code launches, with the bytes that each moves and each matmul's FLOPs.

A tensor counts once for each kernel that reads it and once for each that writes it, whatever caches hold.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from simulated_gpu import library
from simulated_gpu.triton_shares import SHARES

THIN = 256  # a matmul with a side under this is bound by memory and not by arithmetic, as an adapter's are

# The place of each matmul's left operand among its arguments. The right one follows it.
_LEFT_OPERAND = {
    "mm": 0,
    "bmm": 0,
    "_scaled_mm": 0,
    "_scaled_mm_v2": 0,
    "_grouped_mm": 0,
    "addmm": 1,
    "baddbmm": 1,
}
_GATHERS = {"index", "index_select", "gather", "embedding", "take"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
_OVERWRITES = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "normal_", "uniform_"}


class Kernel(NamedTuple):
    """One Triton kernel or one eager operator."""

    kind: Literal["large matmul", "float8 matmul", "thin matmul", "attention", "other"]
    name: str
    bytes: int  # none for attention, and for a large matmul only those of its addend
    flops: int = 0


@contextmanager
def listing_kernels() -> Iterator[list[Kernel]]:
    """The list grows by each kernel. Autograd adds out of place meanwhile, so measure memory apart."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    kernels: list[Kernel] = []
    run = CachingAutotuner.run

    def run_and_note(self: Any, *arguments: Any, **options: Any) -> Any:
        # A kernel from a template has no shares, and counts as touching all of each tensor.
        shares = self.inductor_meta.get(SHARES, [1] * len(arguments))
        moved = sum(share * _bytes(x) for share, x in zip(shares, arguments, strict=False))
        kernels.append(Kernel("other", self.inductor_meta["kernel_name"], round(moved)))
        return run(self, *arguments, **options)

    with patch.object(CachingAutotuner, "run", run_and_note), _EagerKernels(kernels):
        yield kernels


class _EagerKernels(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, kernels: list[Kernel]) -> None:
        super().__init__()
        self._kernels = kernels

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run everything eagerly

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor comes back here as its local shard
        before = library.counts()
        result = operator(*args, **kwargs or {})
        work = library.counts().since(before)
        if work.launches or work.copies or work.memsets:
            self._kernels.append(_describe(operator, args, kwargs or {}, result))
        return result


def _describe(operator: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Kernel:
    name = operator.overloadpacket.__name__
    if name.removesuffix("_") in _LEFT_OPERAND:
        return _matmul(name, args, kwargs, result)
    if "attention" in name:
        return Kernel("attention", name, 0)

    parameters = {parameter.name: parameter for parameter in operator._schema.arguments}
    given = dict(zip(parameters, args, strict=False)) | kwargs
    changed = [x for key, x in given.items() if parameters[key].is_write]
    read = [x for key, x in given.items() if not parameters[key].is_out and key != "out"]
    written = changed or result
    if name in _GATHERS:  # it reads as much of its first argument as it writes
        read = [read[1:], written]
    elif name in _SCATTERS:  # it writes as much of its first argument as its last tensor holds
        read = read[1:]
        written = [x for x in read if isinstance(x, Tensor)][-1:]
    elif name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
        read = read[1:]
    return Kernel("other", name, _bytes(read) + _bytes(written))


def _matmul(name: str, args: tuple, kwargs: dict[str, Any], result: Tensor) -> Kernel:
    place = _LEFT_OPERAND[name.removesuffix("_")]
    left, right = args[place : place + 2]
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    addend = 0
    if place == 1 and kwargs.get("beta", 1):
        # The matmul reads its addend from the result. One that is not there yet is first copied there.
        is_bias = args[0].ndim == 1
        addend = _bytes(args[0]) * (1 if is_bias or args[0].data_ptr() == result.data_ptr() else 3)
    name, flops = f"{name} {rows} x {inner} x {columns}", 2 * left.numel() * columns
    if min(rows, inner, columns) < THIN:
        return Kernel("thin matmul", name, _bytes([left, right, result]) + addend, flops)
    return Kernel("float8 matmul" if left.itemsize == 1 else "large matmul", name, addend, flops)


def _bytes(values: Any) -> int:
    """Those of the device's tensors among `values`. A broadcast dimension counts once."""
    return sum(
        x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tree_leaves(values)
        if isinstance(x, Tensor) and x.is_cuda
    )
