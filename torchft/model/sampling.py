"""Choosing each sequence's next token, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0: the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit
    measured: bool = False  # whether requests get their log-probabilities and entropies


def sample(logits: Tensor, sampling: Sampling, generators: Sequence[torch.Generator]) -> Tensor:
    """A token for each row, drawn with that row's generator alone."""
    if not sampling.temperature:
        return logits.argmax(-1)
    # Beyond these bounds nothing changes, except that fp32 overflows.
    scores = (logits - logits.amax(-1, keepdim=True)) / min(max(sampling.temperature, 1e-30), 1e30)
    if 0 < sampling.top_k < scores.shape[1] or sampling.top_p < 1:
        best = scores.topk(min(sampling.top_k or scores.shape[1], scores.shape[1])).values
        probs = best.softmax(-1)
        if sampling.top_p < 1:
            best[:, 1:].masked_fill_(probs.cumsum(-1)[:, :-1] >= sampling.top_p, inf)
        scores.masked_fill_(scores < best.amin(-1, keepdim=True), -inf)
    noise = torch.empty_like(scores)
    for row, generator in zip(noise, generators, strict=True):
        row.uniform_(generator=generator)
    # The Gumbel-max trick. Unlike a draw from cumulative probabilities, rounding rarely changes its result.
    return (scores - noise.clamp_(min=1e-20).log_().neg_().log_()).argmax(-1)


def measure(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """For each row, its token's log-probability and its entropy."""
    log_probs = (logits / temperature).log_softmax(-1)
    entropies = -torch.linalg.vecdot(log_probs.exp(), log_probs)
    return torch.stack([log_probs.gather(1, tokens[:, None])[:, 0], entropies], 1)
