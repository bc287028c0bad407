"""A reference for attention, and a stand-in for CUDA's flash and memory-efficient operators."""

import math
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def masked_attention(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v), weights, k, v


def _attend(q, k, v, visible, grad=None, out=None, lse=None):
    """The output and its log-sum-exps, [heads, queries]. Given those and `grad`, the three gradients."""
    found, _, keys, values = masked_attention(q.float(), k.float(), v.float(), visible)
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) / q.shape[2] ** 0.5
    scores = scores.masked_fill(~visible, -torch.inf)
    if grad is None:
        return found.contiguous().to(q.dtype), scores.logsumexp(-1)
    weights = (scores - lse[..., None]).exp()
    grad = grad.float()
    grad_weights = torch.einsum("qhd,khd->hqk", grad, values) - (grad * out).sum(-1).T[..., None]
    grad_scores = weights * grad_weights / q.shape[2] ** 0.5
    by_key = torch.einsum("hqk,qhd->khd", grad_scores, q.float()), torch.einsum("hqk,qhd->khd", weights, grad)
    grad_q = torch.einsum("hqk,khd->qhd", grad_scores, keys)
    return [x.to(q.dtype) for x in (grad_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in by_key))]


class FlashOnTheCpu(TorchDispatchMode):
    """The CUDA operators as their schemas, their source and FlashAttention's README define them."""

    def __init__(self, align_to_last_key=True, reads_seqused_k=True):
        super().__init__()
        self.align_to_last_key, self.reads_seqused_k = align_to_last_key, reads_seqused_k
        self.calls = []  # the arguments of each, by name

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        stand_in = {
            aten._flash_attention_forward.default: self._flash,
            aten._flash_attention_backward.default: self._flash,
            aten._efficient_attention_forward.default: self._efficient,
            aten._efficient_attention_backward.default: self._efficient,
        }.get(operator)
        if stand_in is None:
            return operator(*args, **kwargs or {})
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        assert given["dropout_p"] == 0
        self.calls.append(given)
        return stand_in(given, **kwargs or {})

    def _flash(self, given, window_size_left=None, window_size_right=0, seqused_k=None):
        assert window_size_right == 0 and (given["is_causal"] or window_size_left is None)
        q, k, v = (given[name] for name in ("query", "key", "value"))
        window = None if window_size_left is None else window_size_left + 1
        spans = [given[name] for name in ("cum_seq_q", "cum_seq_k", "max_q", "max_k")]
        visible = self._visible(len(q), len(k), *spans, window, seqused_k, given["is_causal"])
        if "grad_out" in given:
            return tuple(_attend(q, k, v, visible, given["grad_out"], given["out"], given["logsumexp"]))
        outputs = []
        for start, stop in pairwise(
            given["cum_seq_q"].tolist()
        ):  # apart, so that a NaN stays in its sequence
            seen = visible[start:stop].any(0)
            outputs.append(_attend(q[start:stop], k[seen], v[seen], visible[start:stop, seen]))
        outs, lses = zip(*outputs, strict=True)
        return torch.cat(outs), torch.cat(lses, 1), *(torch.empty(0) for _ in range(3))

    def _efficient(self, given, window_size=None):
        (q,), (k,), (v,) = (given[name] for name in ("query", "key", "value"))
        assert given["custom_mask_type"] == 2 and given["bias"] is None and q.shape[1] == k.shape[1]
        spans = [given[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
        visible = self._visible(len(q), len(k), *spans, window_size)
        lse_shape = len(spans[0]) - 1, q.shape[1], 32 * math.ceil(spans[2] / 32)
        lengths = spans[0].diff().tolist()
        if "grad_out_" not in given:
            assert given["compute_log_sumexp"]
            out, lse = _attend(q, k, v, visible)
            padded = torch.full(lse_shape, torch.inf)
            for rows, own in zip(padded, lse.split(lengths, 1), strict=True):
                rows[:, : own.shape[1]] = own
            return out[None], padded, *torch.empty(2), *spans[2:]
        assert given["logsumexp"].shape == lse_shape
        assert window_size is None or len(q) == len(k), "kernel_backward.h aligns a window to the first key"
        lse = torch.cat([rows[:, :n] for rows, n in zip(given["logsumexp"], lengths, strict=True)], 1)
        grads = _attend(q, k, v, visible, given["grad_out_"][0], given["out"][0], lse)
        return *(x[None] for x in grads), None

    def _visible(
        self, queries, keys, query_offsets, key_offsets, max_q, max_k, window, used=None, causal=True
    ):
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        query_counts, key_counts = query_offsets.diff(), key_offsets.diff()
        assert query_offsets[-1] == queries and key_offsets[-1] <= keys and query_counts.min() > 0
        if used is not None:
            assert used.dtype == torch.int32 and (key_offsets[:-1] + used <= keys).all()
        assert [query_counts.max(), (key_counts if used is None else used).max()] == [max_q, max_k]
        if used is not None and self.reads_seqused_k:
            key_counts = used
        key_counts = key_counts.clamp(min=1)
        visible = torch.zeros(queries, keys, dtype=torch.bool)
        for top, height, left, width in torch.stack(
            [query_offsets[:-1], query_counts, key_offsets[:-1], key_counts], 1
        ).tolist():
            offset = width - height if self.align_to_last_key else 0
            band = torch.ones(height, width)
            if causal:
                band = band.tril(offset).triu(offset + 1 - (window or keys))
            visible[top : top + height, left : left + width] = band
        return visible
