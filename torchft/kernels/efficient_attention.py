"""Attention where a GPU has no FlashAttention: before Ampere, and in fp32.

It calls the variable-length form of torch's memory-efficient operator. SDPA has the same kernel, but would
keep the keys and values repeated for each query head, and the output twice.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchft.kernels.attention import if_it_slides, kept_results, sum_over_paths
from torchft.model.attention import Kept, plain_attention
from torchft.model.batch import Paths

aten = torch.ops.aten

_CAUSAL_FROM_LAST_KEY = 2  # the operator's CausalFromBottomRight

# In backward, the operator has an fp32 workspace for each path of a call: a row for each query of the call's
# longest path, and about this many more for tiles of keys and values.
EXTRA_ROWS = 192
_FEW_ROWS = 4096


def workspace_rows(nodes: int) -> int:
    """The most rows, each [heads, head_dim] in fp32, that a micro-batch's backward takes as workspace."""
    return max(2 * nodes, _FEW_ROWS)


class _Call(NamedTuple):
    """Neighbouring paths that go through the operator together."""

    queries: slice
    keys: slice  # of the gathered ones
    arguments: tuple[Tensor, Tensor, int, int]  # query and key offsets, and their longest spans


def _calls(paths: Paths) -> Iterator[_Call]:
    """One call for all paths, unless short ones beside a long one would make the workspace too large."""
    own, first = paths.own_lengths, 0
    query_starts, key_starts = [0, *accumulate(own)], [0, *accumulate(paths.lengths)]
    most_rows = workspace_rows(query_starts[-1])
    while first < len(own):
        stop, longest = first + 1, own[first]
        while stop < len(own) and (stop + 1 - first) * (max(longest, own[stop]) + EXTRA_ROWS) <= most_rows:
            stop, longest = stop + 1, max(longest, own[stop])
        query_offsets, key_offsets = (x[first : stop + 1] for x in (paths.cu_seqlens_q, paths.cu_seqlens_k))
        if first:
            query_offsets, key_offsets = query_offsets - query_starts[first], key_offsets - key_starts[first]
        yield _Call(
            slice(query_starts[first], query_starts[stop]),
            slice(key_starts[first], key_starts[stop]),
            (query_offsets, key_offsets, longest, max(paths.lengths[first:stop])),
        )
        first = stop


def _operands(call: _Call, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Each is [1, tokens, heads, head_dim], since the operator does not support GQA."""
    group = q.shape[1] // k.shape[1]
    keys, values = (x[call.keys, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
    return [x.contiguous()[None] for x in (q[call.queries], keys, values)]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _EfficientAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None, kept: Kept
    ) -> Tensor:
        def compute() -> list[Tensor]:
            """The output, and each call's log-sum-exps."""
            gathered, outputs, lses = paths.gather(k, v), [], []
            for call in _calls(paths):
                out, lse, *_ = aten._efficient_attention_forward(
                    *_operands(call, q, *gathered),
                    None,  # no bias
                    *call.arguments,
                    dropout_p=0.0,
                    custom_mask_type=_CAUSAL_FROM_LAST_KEY,
                    compute_log_sumexp=True,
                    window_size=window,
                )
                outputs.append(out[0])
                lses.append(lse)
            return [_joined(outputs), *lses]

        ctx.paths, ctx.window, results = paths, window, kept_results(compute, kept)
        ctx.save_for_backward(q, k, v, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *lses = ctx.saved_tensors
        paths, no_seed = ctx.paths, torch.zeros((), dtype=torch.int64)
        gathered = paths.gather(k, v)

        def gradients(call: _Call, lse: Tensor) -> list[Tensor]:
            grad_q, grad_k, grad_v, _ = aten._efficient_attention_backward(
                grad[call.queries].contiguous()[None],
                *_operands(call, q, *gathered),
                None,  # no bias
                out[None, call.queries],
                *call.arguments,
                lse,
                dropout_p=0.0,
                philox_seed=no_seed,
                philox_offset=no_seed,
                custom_mask_type=_CAUSAL_FROM_LAST_KEY,
                bias_requires_grad=False,
                window_size=ctx.window,
            )
            return [grad_q[0], *(x[0].unflatten(1, (k.shape[1], -1)).sum(2) for x in (grad_k, grad_v))]

        by_call = [gradients(call, lse) for call, lse in zip(_calls(paths), lses, strict=True)]
        grad_q, grad_k, grad_v = (_joined(list(parts)) for parts in zip(*by_call, strict=True))
        return grad_q, sum_over_paths(grad_k, k, paths), sum_over_paths(grad_v, v, paths), None, None, None


def efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, paths: Paths, window: int | None = None, kept: Kept = None
) -> Tensor:
    """What `plain_attention` computes. For backward it keeps q, k, v, the output and the log-sum-exps."""
    window = if_it_slides(window, paths)
    if window and paths.shares:
        # The operator's backward counts a window from the first key, which is wrong after a shared prefix.
        # With shared prefixes, plain attention keeps only q, k and v.
        return plain_attention(q, k, v, paths, window)
    return _EfficientAttention.apply(q, k, v, paths, window, kept)
