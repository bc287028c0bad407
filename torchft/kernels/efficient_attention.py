"""Attention where a GPU has no FlashAttention: before Ampere, and in fp32.

It calls the variable-length form of torch's memory-efficient operator. SDPA has the same kernel, but would
keep the keys and values repeated for each query head, and the output twice.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchft.kernels.attention import (
    if_it_slides,
    kept_results,
    merge_sinks,
    sinks_gradient,
    sinks_train,
    sum_over_paths,
)
from torchft.model.attention import Kept, plain_attention
from torchft.model.batch import Paths

aten = torch.ops.aten

_CAUSAL_FROM_LAST_KEY = 2  # the operator's CausalFromBottomRight

# In backward, the operator has an fp32 workspace for each path of a call: a row for each query of the call's
# longest path, and about this many more for tiles of keys and values.
EXTRA_ROWS = 192
_FEW_ROWS = 4096


def workspace_rows(nodes: int) -> int:
    """Bound the workspace of a micro-batch's backward, in rows that are each [heads, head_dim] in fp32."""
    return max(2 * nodes, _FEW_ROWS)


class _Call(NamedTuple):
    """Neighbouring paths that go through the operator together."""

    queries: slice
    keys: slice  # of the gathered ones
    arguments: tuple[Tensor, Tensor, int, int]  # query and key offsets, and their longest spans


def _calls(paths: Paths) -> Iterator[_Call]:
    """Split a micro-batch's sequences (`paths`) among calls of the memory-efficient attention operator.

    One call takes all, unless short sequences beside a long one would need a large workspace in backward.
    """
    own_lengths = paths.own_lengths
    query_starts = [0, *accumulate(own_lengths)]
    key_starts = [0, *accumulate(paths.lengths)]
    for first, stop in _neighbours(own_lengths, workspace_rows(query_starts[-1])):
        query_offsets = paths.cu_seqlens_q[first : stop + 1]
        key_offsets = paths.cu_seqlens_k[first : stop + 1]
        if first:  # offsets count from the call's own first query and key
            query_offsets = query_offsets - query_starts[first]
            key_offsets = key_offsets - key_starts[first]
        yield _Call(
            queries=slice(query_starts[first], query_starts[stop]),
            keys=slice(key_starts[first], key_starts[stop]),
            arguments=(
                query_offsets,
                key_offsets,
                max(own_lengths[first:stop]),
                max(paths.lengths[first:stop]),
            ),
        )


def _neighbours(own_lengths: Sequence[int], most_rows: int) -> Iterator[tuple[int, int]]:
    """Group consecutive sequences into ranges, (first, stop), that each make one call of the operator.

    `own_lengths` are the sequences' numbers of queries. A call's workspace pads each sequence to the longest,
    and may have `most_rows` rows.
    """
    first = 0
    longest = 0
    for index, length in enumerate(own_lengths):
        longest = max(longest, length)
        if index > first and (index + 1 - first) * (longest + EXTRA_ROWS) > most_rows:
            yield first, index
            first = index
            longest = length
    yield first, len(own_lengths)


def _operands(call: _Call, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Cut out a call's queries, keys and values, each as [1, tokens, heads, head_dim].

    The operator does not support GQA, so keys and values are repeated for each query head.
    """
    group = q.shape[1] // k.shape[1]
    keys, values = (x[call.keys, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
    return [x.contiguous()[None] for x in (q[call.queries], keys, values)]


def _by_query(call: _Call) -> tuple[Tensor, slice, Tensor]:
    """Make an index that reads a call's log-sum-exps, [paths, heads, padded length], as [queries, heads]."""
    offsets, *_ = call.arguments
    queries = torch.arange(call.queries.stop - call.queries.start, device=offsets.device)
    path_of_query = torch.searchsorted(offsets[1:].long(), queries, right=True)
    return path_of_query, slice(None), queries - offsets[path_of_query]


def _joined(parts: list[Tensor]) -> Tensor:
    """Concatenate the calls' results, without a copy if there was only one call."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _EfficientAttention(torch.autograd.Function):
    """The memory-efficient operator over all paths. It keeps q, k, v, the output and its log-sum-exps."""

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

        def compute() -> list[Tensor]:
            """Return the output, and then each call's log-sum-exps."""
            gathered = paths.gather(k, v)
            outputs = []
            lses = []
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
                if sinks is not None:
                    index = _by_query(call)
                    merged = lse[index]
                    merge_sinks(out[0], merged, sinks[call.queries])
                    lse[index] = merged
                outputs.append(out[0])
                lses.append(lse)
            return [_joined(outputs), *lses]

        out, *lses = kept_results(compute, kept)
        ctx.paths = paths
        ctx.window = window
        ctx.save_for_backward(q, k, v, sinks, out, *lses)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of q, k, v and the sinks, from the output's, [tokens, heads, head_dim]."""
        q, k, v, sinks, out, *lses = ctx.saved_tensors
        paths = ctx.paths
        grad_sinks = None
        if sinks_train(ctx):
            of_queries = [lse[_by_query(call)] for call, lse in zip(_calls(paths), lses, strict=True)]
            grad_sinks = sinks_gradient(grad, out, _joined(of_queries), sinks)
        no_seed = torch.zeros((), dtype=torch.int64)  # there is no dropout
        gathered = paths.gather(k, v)

        def gradients(call: _Call, lse: Tensor) -> list[Tensor]:
            """Compute one call's gradients. Those of a repeated key or value are summed over its heads."""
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
        summed = sum_over_paths(grad_k, k, paths), sum_over_paths(grad_v, v, paths)
        return grad_q, *summed, grad_sinks, None, None, None


def efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    paths: Paths,
    window: int | None = None,
    kept: Kept = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention over a prefix tree with the GPU's memory-efficient operator.

    `paths` says which earlier tokens each token sees, and `window` how many at most. `kept` stores the
    results for activation checkpointing. `sinks` are extra softmax scores whose values are zero.
    """
    window = if_it_slides(window, paths)
    if window and paths.shares:
        # The operator's backward counts a window from the first key, which is wrong after a shared prefix.
        # With shared prefixes, plain attention keeps only q, k and v.
        return plain_attention(q, k, v, paths, window, sinks=sinks)
    return _EfficientAttention.apply(q, k, v, sinks, paths, window, kept)
