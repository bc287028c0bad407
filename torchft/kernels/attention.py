"""Attention kernels for the CPU and for CUDA. Each computes what `plain_attention` does."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from torchft.model.attention import WINDOW_TILE, Kept, causal_mask
from torchft.model.batch import Paths, Segment
from torchft.model.recompute import LARGEST_TILE

aten = torch.ops.aten

# Fastest first: each version's name in torch, and the major compute capabilities that it runs on.
FLASH_VERSIONS = {
    "FlashAttention 3": ("FA3", range(9, 10)),
    "FlashAttention 4": ("FA4", range(9, 11)),
    "FlashAttention 2": (None, range(8, 100)),  # torch's own
}


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.float().transpose(0, 1)[None] for x in tensors]


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    first: bool  # whether these queries have no result yet
    mask: Tensor | None = None  # additive. None: causal, aligned to the first key


def _tiles(paths: Paths, window: int | None) -> Iterator[_Tile]:
    """Rectangles that cover every (query, key) pair once. In each, every query sees a key."""
    if window is None:
        # A segment's keys are seen by it and its descendants, which follow it directly.
        for start, stop, end, position in paths.segments:
            yield _Tile(slice(start, end), slice(start, stop), position == 0)
        return
    ancestors: list[Segment] = []
    for segment in paths.segments:
        ancestors = [segment, *(each for each in ancestors if each.end > segment.start)]
        for start in range(segment.start, segment.stop, WINDOW_TILE):
            size, position = min(WINDOW_TILE, segment.stop - start), segment.position + start - segment.start
            for seen in ancestors:  # nearest first
                low = max(position - window + 1, seen.position)
                high = min(position + size, seen.position + seen.stop - seen.start)
                if low >= high:
                    break
                count, shift = min(size, high - 1 + window - position), seen.start - seen.position
                mask = _additive_mask(count, high - low, position - low, window)
                yield _Tile(
                    slice(start, start + count), slice(low + shift, high + shift), seen is segment, mask
                )


def _additive_mask(queries: int, keys: int, offset: int, window: int) -> Tensor:
    return torch.where(causal_mask(queries, keys, offset, window, torch.device("cpu")), 0.0, -torch.inf)


def kept_results(compute: Callable[[], Sequence[Tensor]], kept: Kept) -> Sequence[Tensor]:
    """The results of `compute`, which is not called if `kept` has them already."""
    if kept is None:
        return compute()
    kept[:] = kept or compute()
    return [x.detach() for x in kept]


def _attend_by_segments(q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None) -> list[Tensor]:
    """The output and its log-sum-exps, by which a query's results from several segments are merged."""
    out = torch.empty_like(q, dtype=torch.float32)
    lse = out.new_empty(q.shape[:2])
    for queries, keys, first, mask in _tiles(paths, window):
        results = aten._scaled_dot_product_flash_attention_for_cpu(
            *_heads_first(q[queries], k[keys], v[keys]), is_causal=mask is None, attn_mask=mask
        )
        part, part_lse = (x[0].transpose(0, 1) for x in results)
        if first:
            out[queries], lse[queries] = part, part_lse
        else:
            out[queries].lerp_(part, (part_lse - lse[queries]).sigmoid_()[..., None])
            lse[queries] = torch.logaddexp(lse[queries], part_lse)
    return [out.to(q.dtype), lse]


class _SegmentAttention(torch.autograd.Function):
    """The CPU's flash kernel on the segments of the prefix tree, with no gather."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None, kept: Kept
    ) -> Tensor:
        out, lse = kept_results(partial(_attend_by_segments, q, k, v, paths, window), kept)
        ctx.paths, ctx.window = paths, window
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        grad_q, grad_k, grad_v = grads = [torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v)]
        group = q.shape[1] // k.shape[1]
        step = cpu_backward_kv_heads(len(q), q.shape[1], k.shape[1])
        for (queries, keys, _, mask), first in product(
            _tiles(ctx.paths, ctx.window), range(0, k.shape[1], step)
        ):
            at, kv_at = (
                (queries, slice(first * group, (first + step) * group)),
                (keys, slice(first, first + step)),
            )
            # The kernel parallelizes over KV heads. Repeat them, or there are too few to use all threads.
            repeated = (x[kv_at].repeat_interleave(group, 1) for x in (k, v))
            results = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_heads_first(grad[at], q[at], *repeated, out[at], lse[at]), 0.0, mask is None, attn_mask=mask
            )
            grad_q[at].add_(results[0][0].transpose(0, 1))
            for total, index in (grad_k, 1), (grad_v, 2):
                total[kv_at].add_(results[index][0].transpose(0, 1).unflatten(1, (-1, group)).sum(2))
            del results
        return *(x.to(q.dtype) for x in grads), None, None, None


def cpu_backward_kv_heads(nodes: int, heads: int, kv_heads: int) -> int:
    """How many go through backward at a time. Of a long micro-batch, just enough for all threads."""
    enough = math.ceil(torch.get_num_threads() * kv_heads / heads)
    return min(enough, kv_heads) if nodes > LARGEST_TILE["cpu"] else kv_heads


def if_it_slides(window: int | None, paths: Paths) -> int | None:
    """The window, or None if no path is longer than it."""
    return window if window and window < max(paths.lengths) else None


def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None = None, kept: Kept = None
) -> Tensor:
    return _SegmentAttention.apply(q, k, v, paths, if_it_slides(window, paths), kept)


def _flash_arguments(paths: Paths) -> tuple:
    """Query and key offsets, their longest spans, no dropout, and a causal mask aligned to the last key."""
    return paths.cu_seqlens_q, paths.cu_seqlens_k, max(paths.own_lengths), max(paths.lengths), 0.0, True


def flash_window(window: int | None) -> dict[str, int]:
    """A window as the flash operators' arguments. Theirs does not count the query itself."""
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


class _FlashAttention(torch.autograd.Function):
    """CUDA's variable-length flash kernel over all paths at once.

    These are the operators under `varlen_attn`. That function would keep the gathered keys and values for
    backward, and on torch 2.11 it does not support GQA.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None, kept: Kept
    ) -> Tensor:
        ctx.window = flash_window(window)

        def compute() -> Sequence[Tensor]:
            operands = q, *paths.gather(k, v)
            return aten._flash_attention_forward(*operands, *_flash_arguments(paths), False, **ctx.window)[:4]

        ctx.paths, results = paths, kept_results(compute, kept)
        ctx.save_for_backward(q, k, v, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *random_state = ctx.saved_tensors
        paths = ctx.paths
        operands = grad.contiguous(), q, *paths.gather(k, v), out, lse
        grad_q, *grads = aten._flash_attention_backward(
            *operands, *_flash_arguments(paths), *random_state, **ctx.window
        )
        del operands
        return grad_q, *(sum_over_paths(part, k, paths) for part in grads), None, None, None


def sum_over_paths(grad: Tensor, x: Tensor, paths: Paths) -> Tensor:
    """The gradient of `x`, from that of `paths.gather(x)`. A shared node's is summed in fp32."""
    if not paths.shares:
        return grad
    return torch.zeros_like(x, dtype=torch.float32).index_add_(0, paths.nodes, grad.float()).to(x.dtype)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None = None, kept: Kept = None
) -> Tensor:
    return _FlashAttention.apply(q, k, v, paths, if_it_slides(window, paths), kept)


def flash_is_active(version: str) -> bool:
    return FLASH_VERSIONS[version][0] == torch_attention.current_flash_attention_impl()


def activate_flash(version: str, capability: int) -> bool:
    """Switch the whole process to this version. False if the GPU is unsupported or the package missing."""
    name, capabilities = FLASH_VERSIONS[version]
    if capability not in capabilities:
        return False
    if flash_is_active(version):
        return True
    if name is None:
        torch_attention.restore_flash_attention_impl()
        return True
    try:
        torch_attention.activate_flash_attention_impl(name)
    except ModuleNotFoundError:
        return False
    return True
