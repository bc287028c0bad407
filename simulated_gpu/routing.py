"""Without values: makes up how many tokens each expert gets, since the host sizes its matmuls by that.

The groups' ends come from `searchsorted`, or their sizes from `bincount`. Here those results carry made-up
values on the host, which follow them through further operators until the program reads them. The device is
asked for all the same work.
"""

import random
from functools import wraps
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

# Loads are log-normal, as a trained router's are uneven. Of 128 experts the busiest gets 4 times the mean.
_SPREAD = 0.6
_FEW_EXPERTS = 8  # up to here they are even, or one might get more rows than there are tokens


def install() -> None:
    searchsorted, bincount = torch.searchsorted, Tensor.bincount

    @wraps(searchsorted)
    def searchsorted_with_values(rows: Tensor, experts: Any, **options: Any) -> Tensor:
        ends = searchsorted(rows, experts, **options)
        if torch.compiler.is_compiling() or not (ends.is_cuda and ends.ndim == 1 and options.get("right")):
            return ends
        return _with_values(ends, torch.tensor(made_up_ends(len(rows), len(ends)), dtype=ends.dtype))

    @wraps(bincount)
    def bincount_with_values(rows: Tensor, *args: Any, **options: Any) -> Tensor:
        sizes = bincount(rows, *args, **options)
        if not sizes.is_cuda:
            return sizes
        return _with_values(sizes, torch.tensor([0, *made_up_ends(len(rows), len(sizes))]).diff())

    torch.searchsorted = searchsorted_with_values  # type: ignore[assignment]
    Tensor.bincount = bincount_with_values  # type: ignore[method-assign,assignment]


def made_up_ends(rows: int, experts: int) -> list[int]:
    """Where each expert's rows end, when they are sorted by expert."""
    draw, spread = random.Random(0), _SPREAD if experts > _FEW_EXPERTS else 0
    loads = list(accumulate(draw.lognormvariate(0, spread) for _ in range(experts)))
    return [round(rows * load / loads[-1]) for load in loads]


class _WithValues(Tensor):
    """A tensor of the device, whose values are known on the host."""

    on_host: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            unknown = [x for x in tree_leaves((args, kwargs)) if type(x) is Tensor and x.is_cuda]
        if unknown or function.__name__ == "__get__":  # which reads an attribute, such as the device
            return result
        args, kwargs = tree_map(lambda x: x.on_host if isinstance(x, cls) else x, (args, kwargs))
        return tree_map(_with_values, result, function(*args, **kwargs))


def _with_values(result: Any, on_host: Any) -> Any:
    if not (isinstance(result, Tensor) and result.is_cuda):
        return on_host
    known = result.as_subclass(_WithValues)
    known.on_host = on_host
    return known
