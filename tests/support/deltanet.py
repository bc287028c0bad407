"""A hybrid model's switches, the delta rule token by token, and a stand-in for flash-linear-attention."""

from itertools import pairwise

import torch

DELTANET = {"n_layers": 3, "mixers": ("deltanet", "attention", "deltanet"), "gated_attention": True}
DELTANET |= {"delta_key_heads": 2, "delta_value_heads": 4, "delta_key_dim": 8, "delta_value_dim": 12}
DELTANET |= {"delta_conv_taps": 4, "qk_norm": True, "zero_centered_norm": True, "rotary_dim": 4}


def token_by_token(q, k, v, log_decay, beta, state=None):
    """One sequence's outputs and last state, by the recurrence as the paper writes it."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * q.shape[-1] ** -0.5, k))
    if state is None:
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
    outputs = []
    for t in range(len(v)):
        state = state * log_decay[t].exp()[:, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(outputs), state


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    *,
    initial_state,
    output_final_state,
    use_qk_l2norm_in_kernel,
    cu_seqlens,
    cu_seqlens_cpu,
):
    """What flash-linear-attention 0.6.2 documents of this operator, for sequences laid end to end."""
    assert len(q) == 1 and use_qk_l2norm_in_kernel and cu_seqlens.equal(cu_seqlens_cpu)
    spans = list(pairwise(cu_seqlens.tolist()))
    starts = [None] * len(spans) if initial_state is None else initial_state
    results = [
        token_by_token(*(x[0, first:stop].float() for x in (q, k, v, g, beta)), state)
        for (first, stop), state in zip(spans, starts, strict=True)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs)[None].to(v.dtype), torch.stack(states) if output_final_state else None
