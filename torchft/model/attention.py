"""Causal attention along paths: the plain form, and a kernel each for the CPU and for CUDA.

Each takes queries [nodes, heads, head_dim], keys and values [nodes, kv_heads, head_dim], and the paths.
"""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchft.model.paths import Paths

aten = torch.ops.aten


class Kernel(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, paths: Paths) -> Tensor: ...


def attend_to_history(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One sequence, whose last len(q) tokens are the queries."""
    mask = None
    if 1 < len(q) < len(k):
        # SDPA's own causal mask is aligned to the first key, and this one to the last.
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    if q.is_cuda:
        # The memory-efficient kernel, the only fused one for fp32 and older GPUs, has no grouped queries.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    is_causal, grouped = q.shape[2] == k.shape[2], q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=grouped)
    return out[0].transpose(0, 1)


def _along(paths: Paths, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.index_select(0, paths.nodes) for x in tensors) if paths.shares else tensors


def plain_attention(q: Tensor, k: Tensor, v: Tensor, paths: Paths) -> Tensor:
    """SDPA, path by path. It runs anywhere."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Gathered in fp32, so that a shared node's gradients are summed in it.
        keys, values = (x.to(q.dtype).split(paths.lengths) for x in _along(paths, k.float(), v.float()))
        return torch.cat(list(map(attend_to_history, q.split(paths.own_lengths), keys, values)))

    if paths.shares and torch.is_grad_enabled():
        return checkpoint(attend, q, k, v, use_reentrant=False, preserve_rng_state=False)
    return attend(q, k, v)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.float().transpose(0, 1)[None] for x in tensors]


class _RunAttention(torch.autograd.Function):
    """The CPU's flash kernel, once for each run of the tree, with no gather and no mask.

    A run's keys are seen by the run and its descendants, which follow it directly: that is a causal mask
    aligned to the first key. A query's results from its runs are blended by their softmax denominators.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, paths: Paths) -> Tensor:
        out = torch.empty_like(q, dtype=torch.float32)
        log_sums = out.new_empty(q.shape[:2])
        for start, stop, end, position in paths.runs:
            operands = _heads_first(q[start:end], k[start:stop], v[start:stop])
            results = aten._scaled_dot_product_flash_attention_for_cpu(*operands, is_causal=True)
            part, log_sum = (x[0].transpose(0, 1) for x in results)
            if position == 0:
                out[start:end], log_sums[start:end] = part, log_sum
            else:
                out[start:end].lerp_(part, (log_sum - log_sums[start:end]).sigmoid_()[..., None])
                log_sums[start:end] = torch.logaddexp(log_sums[start:end], log_sum)
        out = out.to(q.dtype)
        ctx.runs = paths.runs
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.zeros_like(q, dtype=torch.float32), *map(torch.empty_like, (k, v))
        # The kernel gives each thread whole key heads, and there are too few of those to share out evenly.
        group = q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        for start, stop, end, _ in ctx.runs:
            queries, keys = slice(start, end), slice(start, stop)
            operands = _heads_first(
                grad[queries], q[queries], k[keys], v[keys], out[queries], log_sums[queries]
            )
            results = aten._scaled_dot_product_flash_attention_for_cpu_backward(*operands, 0.0, True)
            part, *key_parts = (x[0].transpose(0, 1) for x in results)
            grad_q[queries].add_(part)
            grad_k[keys], grad_v[keys] = (x.unflatten(1, (-1, group)).sum(2) for x in key_parts)
        return grad_q.to(q.dtype), grad_k, grad_v, None


def cpu_attention(q: Tensor, k: Tensor, v: Tensor, paths: Paths) -> Tensor:
    return _RunAttention.apply(q, k, v, paths)


def _flash_arguments(paths: Paths) -> tuple:
    """Query and key bounds, their longest spans, no dropout, and a causal mask aligned to the last key."""
    return paths.own_bounds, paths.bounds, max(paths.own_lengths), max(paths.lengths), 0.0, True


class _FlashAttention(torch.autograd.Function):
    """CUDA's variable-length flash kernel over all paths at once.

    These are the operators under `varlen_attn`. That function would keep the gathered keys and values for
    backward, and on torch 2.11 it has no grouped queries.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, paths: Paths) -> Tensor:
        results = aten._flash_attention_forward(q, *_along(paths, k, v), *_flash_arguments(paths), False)
        ctx.paths = paths
        ctx.save_for_backward(q, k, v, *results[:4])
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, *random_state = ctx.saved_tensors
        paths = ctx.paths
        grad_q, *grads = aten._flash_attention_backward(
            grad.contiguous(), q, *_along(paths, k, v), out, log_sums, *_flash_arguments(paths), *random_state
        )
        if paths.shares:
            zeros = torch.zeros_like(k, dtype=torch.float32)
            grads = [zeros.index_add(0, paths.nodes, part.float()).to(k.dtype) for part in grads]
        return grad_q, *grads, None


def flash_attention(q: Tensor, k: Tensor, v: Tensor, paths: Paths) -> Tensor:
    return _FlashAttention.apply(q, k, v, paths)
