"""Causal attention in plain PyTorch.

Queries are [nodes, heads, head_dim], and keys and values [nodes, kv_heads, head_dim].

A sink is one more score in a query's softmax, whose value is zero, so that a head can attend to nothing.
`sinks` has one for each query and head, [nodes, heads, 1], in fp32.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchft.model.batch import Paths

WINDOW_TILE = 256  # how many queries attend at a time under a window or with sinks, to keep masks small

# Where a kernel may leave its results. Given them back, it computes nothing and is ready for backward.
Kept = list[Tensor] | None


class AttentionKernel(Protocol):
    """An implementation of causal attention over a prefix tree. `plain_attention` is the reference."""

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        paths: Paths,
        window: int | None = None,
        kept: Kept = None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...


def causal_mask(queries: int, keys: int, offset: int, window: int | None, device: torch.device) -> Tensor:
    """Make a mask, [queries, keys], that is True where a query sees a key.

    The first query is `offset` positions after the first key.
    """
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(offset)
    return mask if window is None else mask.triu(offset - window + 1)


def attend_to_history(
    q: Tensor, k: Tensor, v: Tensor, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    """Compute attention within one sequence, whose last len(q) tokens are the queries.

    Each query sees the last `window` tokens up to and with itself, or without a window all of them. `sinks`,
    [queries, heads, 1], are extra softmax scores whose values are zero. With those or a window, a tile of
    `WINDOW_TILE` queries attends at a time, to keep the masks small.
    """
    if sinks is None and (window is None or len(k) <= window):
        # SDPA's own causal mask is aligned to the first key, and this one to the last.
        needs_mask = 1 < len(q) < len(k)
        mask = causal_mask(len(q), len(k), len(k) - len(q), None, q.device) if needs_mask else None
        return _sdpa(q, k, v, mask)
    tiles = []
    first_positions = range(len(k) - len(q), len(k), WINDOW_TILE)
    for index, (first, tile) in enumerate(zip(first_positions, q.split(WINDOW_TILE), strict=True)):
        start = max(first - window + 1, 0) if window else 0  # the keys that any of the tile's queries see
        stop = first + len(tile)
        mask = causal_mask(len(tile), stop - start, first - start, window, q.device)
        operands = tile, k[start:stop], v[start:stop], mask
        if sinks is None:
            tiles.append(_sdpa(*operands))
        else:  # it runs again in backward, or the tiles would keep a score for every query and key
            own_sinks = sinks[index * WINDOW_TILE : (index + 1) * WINDOW_TILE]
            tiles.append(
                checkpoint(_with_sinks, *operands, own_sinks, use_reentrant=False, preserve_rng_state=False)
            )
    return torch.cat(tiles)


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor) -> Tensor:
    """Compute attention under `mask`, [queries, keys], by matmuls and a softmax, since SDPA has no sinks.

    A sink, [queries, heads, 1], is one more score in the softmax, whose value is zero.
    """
    by_kv_head = (k.shape[1], -1)
    scaled = (q * q.shape[2] ** -0.5).unflatten(1, by_kv_head)  # [queries, kv_heads, heads of each, head_dim]
    scores = torch.einsum("qhgd,khd->qhgk", scaled, k).masked_fill(~mask[:, None, None], -torch.inf)
    weights = softmax_with_sinks(scores, sinks.unflatten(1, by_kv_head))
    return torch.einsum("qhgk,khd->qhgd", weights, v).flatten(1, 2)


def softmax_with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """Turn `scores`, [..., keys], into weights that sum to 1 less the share of the `sinks`, [..., 1]."""
    return torch.cat([scores.float(), sinks], -1).softmax(-1)[..., :-1].to(scores.dtype)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Call SDPA on one sequence. Without a mask it is causal, unless a single query sees all the keys."""
    if q.is_cuda:
        # The memory-efficient kernel, the only fused one for fp32 and older GPUs, does not support GQA.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    is_causal = mask is None and len(q) == len(k)
    grouped = q.shape[1] != k.shape[1]
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, head_dim]
    return sdpa_without_cudnn(q, k, v, mask, is_causal, grouped)[0].transpose(0, 1)


def sdpa_without_cudnn(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool = False, grouped: bool = False
) -> Tensor:
    """Call SDPA on [batch, heads, tokens, head_dim], with any backend that the caller allows but cuDNN.

    torch prefers cuDNN on Hopper and Blackwell. It takes a fraction of a second to plan for each new shape,
    and here nearly every call has one.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=grouped)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    paths: Paths,
    window: int | None = None,
    kept: Kept = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention over a prefix tree, by SDPA on each path (one sequence's tokens) in turn.

    It runs on any device, and is the kernels' reference. `sinks` are extra softmax scores whose values are
    zero. It ignores `kept`, where a kernel may store its results. Where paths share a prefix, it runs again
    in backward, so that the gathered keys and values need not be saved.
    """

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        # Gather in fp32, so that the gradients of a shared token are summed in fp32.
        keys, values = (x.to(q.dtype).split(paths.lengths) for x in paths.gather(k.float(), v.float()))
        by_path = zip(q.split(paths.own_lengths), keys, values, strict=True)
        if sinks is None:
            return torch.cat([attend_to_history(*path, window) for path in by_path])
        with_sinks = zip(by_path, sinks.split(paths.own_lengths), strict=True)
        return torch.cat([attend_to_history(*path, window, own) for path, own in with_sinks])

    if paths.shares and torch.is_grad_enabled():
        return checkpoint(attend, q, k, v, sinks, use_reentrant=False, preserve_rng_state=False)
    return attend(q, k, v, sinks)
