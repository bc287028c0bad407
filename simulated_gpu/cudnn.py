"""Stands in for cuDNN's attention, which needs a real driver, and notes the shapes that it is given.

torch's own dispatcher still decides when cuDNN is used. It is slow to build a plan for each new shape.
"""

import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor

calls_by_shape: Counter[tuple] = Counter()

_operators = torch.library.Library("aten", "IMPL")


def install() -> None:
    with warnings.catch_warnings(action="ignore"):  # that a kernel of torch's is replaced
        _operators.impl("_scaled_dot_product_cudnn_attention", _forward, "CUDA")
        _operators.impl("_scaled_dot_product_cudnn_attention_backward", _backward, "CUDA")


def _note(way: str, *tensors: Tensor | None) -> None:
    calls_by_shape[(way, *((*x.shape, *x.stride()) for x in tensors if x is not None))] += 1


def _forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *_: Any, **__: Any) -> tuple:
    """The tensors are [batch, heads, tokens, head_dim]."""
    _note("forward", query, key, value, bias)
    log_sum_exps = query.new_empty(*query.shape[:3], 1, dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return torch.empty_like(query), log_sum_exps, None, None, query.shape[2], key.shape[2], seed, offset, None


def _backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple:
    _note("backward", query, key, value)
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
