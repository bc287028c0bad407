"""Attention kernels for the CPU and for CUDA. Each computes what `plain_attention` does.

Queries and the output are [nodes, heads, head_dim], and keys and values [nodes, kv_heads, head_dim]. "lse" is
the log-sum-exp of each query's scores, which is all that backward needs to know of the softmax.

No operator knows of sinks. A sink is a key whose value is zero, so it is merged into an operator's output and
lse afterwards. Given those, the operator's backward is exact for the queries, keys and values.
"""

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


class FlashVersion(NamedTuple):
    """A `FlashVersion` is one release of FlashAttention, with the GPUs that it runs on."""

    name_in_torch: str | None  # None: torch's own, which needs no package
    capabilities: range  # the major compute capabilities that it runs on


# The fastest comes first.
FLASH_VERSIONS = {
    "FlashAttention 3": FlashVersion("FA3", range(9, 10)),
    "FlashAttention 4": FlashVersion("FA4", range(9, 11)),
    "FlashAttention 2": FlashVersion(None, range(8, 100)),
}


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """Turn each [nodes, heads, ...] into [1, heads, nodes, ...] in fp32, as the CPU's operator takes it."""
    return [x.float().transpose(0, 1)[None] for x in tensors]


def _nodes_first(x: Tensor) -> Tensor:
    """Turn a result of the CPU's operator, [1, heads, nodes, ...], into [nodes, heads, ...]."""
    return x[0].transpose(0, 1)


class _Tile(NamedTuple):
    """A rectangle of the attention matrix, which one call of the CPU's operator computes."""

    queries: slice  # of the nodes
    keys: slice
    first: bool  # whether these queries have no result yet
    mask: Tensor | None = None  # additive. None: causal, aligned to the first key


def _tiles(paths: Paths, window: int | None) -> Iterator[_Tile]:
    """Yield the rectangles of the attention matrix that the CPU's operator computes, one in each call.

    Together they cover each pair of a query and a key that it sees once, and in each one every query sees a
    key. `paths` is the micro-batch's prefix tree, and a segment is a run of its tokens without a fork.
    """
    if window is None:
        # A segment's keys are seen by it and its descendants, which follow it directly.
        for start, stop, end, position in paths.segments:
            yield _Tile(slice(start, end), slice(start, stop), first=position == 0)
        return
    lineage: list[Segment] = []  # a segment and its ancestors, nearest first
    for segment in paths.segments:
        lineage = [segment, *(each for each in lineage if each.end > segment.start)]
        for start in range(segment.start, segment.stop, WINDOW_TILE):
            yield from _windowed_tiles(start, lineage, window)


def _windowed_tiles(start: int, lineage: list[Segment], window: int) -> Iterator[_Tile]:
    """Yield the rectangles of sliding-window attention for up to `WINDOW_TILE` queries, from `start` on.

    `lineage` is the queries' own segment (a run of tokens without a fork in the prefix tree), and then its
    ancestors, nearest first. Each segment that the window reaches gives one rectangle. `start` and the slices
    index the micro-batch's flat tokens, while a position counts from a sequence's beginning.
    """
    own = lineage[0]
    size = min(WINDOW_TILE, own.stop - start)
    position = own.position + start - own.start  # of the first query
    for segment in lineage:
        # The segment's keys at the positions from `low` to `high` are seen by some of the queries.
        low = max(position - window + 1, segment.position)
        high = min(position + size, segment.position + segment.stop - segment.start)
        if low >= high:
            return
        queries = min(size, high - 1 + window - position)  # later ones have slid past all these keys
        to_node = segment.start - segment.position
        mask = _additive_mask(queries, high - low, position - low, window)
        yield _Tile(slice(start, start + queries), slice(low + to_node, high + to_node), segment is own, mask)


def _additive_mask(queries: int, keys: int, offset: int, window: int) -> Tensor:
    """Make `causal_mask` as what is added to the scores: 0 where a query sees a key, and else -inf."""
    return torch.where(causal_mask(queries, keys, offset, window, torch.device("cpu")), 0.0, -torch.inf)


def kept_results(compute: Callable[[], Sequence[Tensor]], kept: Kept) -> Sequence[Tensor]:
    """Call `compute`, or reuse its results when activation checkpointing runs attention again.

    The first call fills the empty list `kept`, and the second returns what is in it. With None, nothing is
    stored.
    """
    if kept is None:
        return compute()
    if not kept:
        kept.extend(compute())
    return [x.detach() for x in kept]


def merge_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """Give the `sinks`, [nodes, heads, 1], their share of the softmax in `out` and in `lse`, [nodes, heads].

    Both change in place. The keys are left with exp(lse) / (exp(lse) + exp(sink)) = sigmoid(lse - sink).
    """
    out.mul_((lse[..., None] - sinks).sigmoid_())
    lse.copy_(torch.logaddexp(lse, sinks[..., 0]))


def sinks_train(ctx: Any) -> bool:
    """Whether there are sinks that need a gradient, in an autograd function that takes q, k, v and sinks."""
    _q, _k, _v, sinks, *_others = ctx.needs_input_grad
    return sinks


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Compute the gradient of the `sinks` from that of `out`. `out` and `lse` are as `merge_sinks` left them.

    As a sink grows, the output shrinks at the rate of the sink's share, which is exp(sink - lse).
    """
    return -(sinks - lse[..., None]).exp() * (grad * out).sum(-1, keepdim=True, dtype=torch.float32)


def _attend_by_segments(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, paths: Paths, window: int | None
) -> list[Tensor]:
    """Compute attention's output and its log-sum-exp (lse), [nodes, heads], in rectangles of scores.

    A query's results from two sets of keys merge exactly. The second has the share
    exp(lse_2) / (exp(lse_1) + exp(lse_2)) = sigmoid(lse_2 - lse_1) of the output.
    """
    out = torch.empty_like(q, dtype=torch.float32)
    lse = out.new_empty(q.shape[:2])
    for queries, keys, first, mask in _tiles(paths, window):
        results = aten._scaled_dot_product_flash_attention_for_cpu(
            *_heads_first(q[queries], k[keys], v[keys]), is_causal=mask is None, attn_mask=mask
        )
        part, part_lse = map(_nodes_first, results)
        if first:
            out[queries] = part
            lse[queries] = part_lse
        else:
            out[queries].lerp_(part, (part_lse - lse[queries]).sigmoid_()[..., None])
            lse[queries] = torch.logaddexp(lse[queries], part_lse)
    if sinks is not None:
        merge_sinks(out, lse, sinks)
    return [out.to(q.dtype), lse]


class _SegmentAttention(torch.autograd.Function):
    """The CPU's flash kernel on the segments of the prefix tree. Shared keys are read where they lie."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        paths: Paths,
        window: int | None,
        kept: Kept,
    ) -> Tensor:
        """Compute causal attention over the prefix tree `paths`: [nodes, heads, head_dim], like `q`.

        A node is a token, held once however many sequences share it. `kept` stores the results, so that
        activation checkpointing need not compute them again.
        """
        out, lse = kept_results(partial(_attend_by_segments, q, k, v, sinks, paths, window), kept)
        ctx.paths = paths
        ctx.window = window
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of q, k, v and the sinks, summed over rectangles of the attention matrix.

        Each rectangle's are exact, since it is given the output and log-sum-exp (lse) of the whole softmax.
        """
        q, k, v, sinks, out, lse = ctx.saved_tensors
        grad_sinks = sinks_gradient(grad, out, lse, sinks) if sinks_train(ctx) else None
        grad_q, grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
        heads = q.shape[1]
        kv_heads = k.shape[1]
        group = heads // kv_heads  # query heads for each KV head
        step = cpu_backward_kv_heads(len(q), heads, kv_heads)
        for tile, first_head in product(_tiles(ctx.paths, ctx.window), range(0, kv_heads, step)):
            q_at = (tile.queries, slice(first_head * group, (first_head + step) * group))
            kv_at = (tile.keys, slice(first_head, first_head + step))
            # The kernel parallelizes over KV heads. Repeat them, or there are too few to use all threads.
            repeated = (x[kv_at].repeat_interleave(group, 1) for x in (k, v))
            tile_q, tile_k, tile_v = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_heads_first(grad[q_at], q[q_at], *repeated, out[q_at], lse[q_at]),
                dropout_p=0.0,
                is_causal=tile.mask is None,
                attn_mask=tile.mask,
            )
            grad_q[q_at].add_(_nodes_first(tile_q))
            grad_k[kv_at].add_(_nodes_first(tile_k).unflatten(1, (-1, group)).sum(2))
            grad_v[kv_at].add_(_nodes_first(tile_v).unflatten(1, (-1, group)).sum(2))
            del tile_q, tile_k, tile_v  # before the next tile's are made
        return grad_q.to(q.dtype), grad_k.to(q.dtype), grad_v.to(q.dtype), grad_sinks, None, None, None


def cpu_backward_kv_heads(nodes: int, heads: int, kv_heads: int) -> int:
    """Choose how many KV heads go through the CPU's backward at a time.

    All do, except in a long micro-batch: there just enough to keep all threads busy, to save memory.
    """
    enough = math.ceil(torch.get_num_threads() * kv_heads / heads)
    return min(enough, kv_heads) if nodes > LARGEST_TILE["cpu"] else kv_heads


def if_it_slides(window: int | None, paths: Paths) -> int | None:
    """Return the window, or None if no path is longer than it, so that it would hide nothing."""
    return window if window and window < max(paths.lengths) else None


def cpu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    paths: Paths,
    window: int | None = None,
    kept: Kept = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention over a prefix tree with the CPU's flash kernel.

    `paths` says which earlier tokens each token sees, and `window` how many at most. `kept` stores the
    results for activation checkpointing. `sinks` are extra softmax scores whose values are zero.
    """
    return _SegmentAttention.apply(q, k, v, sinks, paths, if_it_slides(window, paths), kept)


def _flash_arguments(paths: Paths) -> tuple:
    """Give the flash operators' positional arguments that follow the tensors.

    They are the paths' query and key offsets, their longest spans, no dropout, and a causal mask, which these
    operators align to the last key.
    """
    return paths.cu_seqlens_q, paths.cu_seqlens_k, max(paths.own_lengths), max(paths.lengths), 0.0, True


def flash_window(window: int | None) -> dict[str, int]:
    """Spell a window as the flash operators' arguments. Theirs does not count the query itself."""
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


class _FlashAttention(torch.autograd.Function):
    """CUDA's variable-length flash kernel over all paths at once.

    These are the operators under `varlen_attn`. That function would keep the gathered keys and values for
    backward, and on torch 2.11 it does not support GQA.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        paths: Paths,
        window: int | None,
        kept: Kept,
    ) -> Tensor:
        """Attend along each path. `q` and the result are [tokens, heads, head_dim].

        A path is one sequence's tokens, with any prefix that it shares. `sinks` are extra softmax scores
        whose values are zero. `kept` stores the results, so that activation checkpointing need not compute
        them again.
        """
        ctx.window = flash_window(window)

        def compute() -> Sequence[Tensor]:
            out, lse, seed, offset, _debug_mask = aten._flash_attention_forward(
                q, *paths.gather(k, v), *_flash_arguments(paths), False, **ctx.window
            )
            if sinks is not None:
                merge_sinks(out, lse.T, sinks)  # this operator's lse is [heads, nodes]
            return out, lse, seed, offset

        out, lse, *random_state = kept_results(compute, kept)
        ctx.paths = paths
        ctx.save_for_backward(q, k, v, sinks, out, lse, *random_state)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of q, k, v and the sinks, from the output's, [tokens, heads, head_dim].

        The kernel reads a copy of a shared prefix's keys and values for each sequence (a path), so the
        copies' gradients are summed.
        """
        q, k, v, sinks, out, lse, *random_state = ctx.saved_tensors
        paths = ctx.paths
        grad_sinks = sinks_gradient(grad, out, lse.T, sinks) if sinks_train(ctx) else None
        operands = grad.contiguous(), q, *paths.gather(k, v), out, lse
        grad_q, grad_k, grad_v = aten._flash_attention_backward(
            *operands, *_flash_arguments(paths), *random_state, **ctx.window
        )
        del operands  # the gathered keys and values, before the sums are made
        summed = sum_over_paths(grad_k, k, paths), sum_over_paths(grad_v, v, paths)
        return grad_q, *summed, grad_sinks, None, None, None


def sum_over_paths(grad: Tensor, x: Tensor, paths: Paths) -> Tensor:
    """Sum the gradients of the copies that `paths.gather(x)` made of shared tokens, in fp32.

    `grad` has a row for each token of each sequence, and the result has the shape of `x`.
    """
    if not paths.shares:
        return grad
    return torch.zeros_like(x, dtype=torch.float32).index_add_(0, paths.nodes, grad.float()).to(x.dtype)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    paths: Paths,
    window: int | None = None,
    kept: Kept = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention over a prefix tree with the GPU's active version of FlashAttention.

    `paths` says which earlier tokens each token sees, and `window` how many at most. `kept` stores the
    results for activation checkpointing. `sinks` are extra softmax scores whose values are zero.
    """
    return _FlashAttention.apply(q, k, v, sinks, paths, if_it_slides(window, paths), kept)


def flash_is_active(version: str) -> bool:
    """Whether torch's flash operators run this version now."""
    return FLASH_VERSIONS[version].name_in_torch == torch_attention.current_flash_attention_impl()


def activate_flash(version: str, capability: int) -> bool:
    """Switch the whole process to a version of FlashAttention, on a GPU of this major capability.

    Returns False if the version does not run on the GPU, or its package is missing.
    """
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
