"""Choosing each sequence's next token, on the device.

Tokens are drawn by the Gumbel-max trick: the highest of the scores plus noise. Unlike a draw from cumulative
probabilities, rounding rarely changes its result. A row's noise comes from its own reply's seed alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.errors import UserError

Draw = Callable[[Tensor], Tensor]  # from scores, [rows, vocabulary], to a token for each row

_BLOCK = 128  # tokens. It divides most vocabularies


@dataclass(frozen=True)
class Sampling:
    """`Sampling` holds the settings by which a reply's tokens are chosen, and by which the reply ends."""

    max_tokens: int | None = None  # None is for `limits.with_limit` to fill in
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    stop: Sequence[str] = ()  # a reply ends before the first of these texts
    measured: bool = False  # whether requests get their tokens' log-probabilities and entropies

    def __post_init__(self) -> None:
        """Make `stop` a list, and refuse a setting that is out of its range."""
        # Users also give one text, or None.
        object.__setattr__(self, "stop", [self.stop] if isinstance(self.stop, str) else list(self.stop or ()))
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens > 0):
            raise UserError("max_tokens must be 1 or more")
        if not 0 <= self.temperature < inf:
            raise UserError("temperature must be 0 or more")
        if not 0 < self.top_p <= 1:
            raise UserError("top_p must be above 0, and at most 1")
        if not (isinstance(self.top_k, int) and self.top_k >= 0):
            raise UserError("top_k must be 0 or more")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError("stop takes texts that are not empty")


def sample(logits: Tensor, sampling: Sampling, draw: Draw, vocab_size: int | None = None) -> Tensor:
    """Choose a token, [rows], for each row of `logits`, [rows, vocabulary].

    `draw` gets scores whose highest in each row is 0. `vocab_size` is the tokenizer's: logits past it are of
    the output layer's padding rows, and are never chosen.
    """
    token_logits = logits[:, :vocab_size]
    if not sampling.temperature:
        return token_logits.argmax(-1)
    # Beyond these bounds nothing changes, except that fp32 overflows.
    scores = (logits - token_logits.amax(-1, keepdim=True)).div_(min(max(sampling.temperature, 1e-30), 1e30))
    scores[:, token_logits.shape[1] :] = -inf
    # Filtering finds each row's lowest score that is kept, and masks all below it.
    if 0 < sampling.top_k < scores.shape[1] or sampling.top_p < 1:
        best = scores.topk(min(sampling.top_k or scores.shape[1], scores.shape[1])).values
        probs = best.softmax(-1)
        if sampling.top_p < 1:  # a token is left out if the likelier ones reach top_p without it
            best[:, 1:].masked_fill_(probs.cumsum(-1)[:, :-1] >= sampling.top_p, inf)
        scores.masked_fill_(scores < best.amin(-1, keepdim=True), -inf)
    return draw(scores)


def draw_with_generators(generators: Sequence[torch.Generator], scores: Tensor) -> Tensor:
    """Draw a token, [rows], from softmax(`scores`), [rows, vocabulary], with a generator for each row.

    This is the CPU's draw. It makes a call for each row, which would be too slow on a GPU.
    """
    noise = torch.empty_like(scores)
    for row, generator in zip(noise, generators, strict=True):
        row.uniform_(generator=generator)
    return (scores - noise.clamp_(min=1e-20).log_().neg_().log_()).argmax(-1)


def draw_with_keys(keys: Sequence[int], scores: Tensor) -> Tensor:
    """Draw a token, [rows], from softmax(`scores`), [rows, vocabulary], with noise hashed from `keys`.

    This is a GPU's draw, which takes the same few launches for any number of rows.
    It draws a block of the vocabulary by the blocks' total probabilities, and then a token of that block.
    That is the same distribution from a hundredth of the noise, so the noise can be fp64.
    """
    count = math.ceil(scores.shape[1] / _BLOCK)
    if missing := count * _BLOCK - scores.shape[1]:
        scores = F.pad(scores, (0, missing), value=-inf)
    blocks = scores.unflatten(1, (count, _BLOCK))  # [rows, blocks, _BLOCK]
    on_device = torch.tensor(keys, dtype=torch.int64).to(scores.device, non_blocking=True)
    bits = random_bits(on_device, count + _BLOCK)
    block_noise, token_noise = gumbel_noise(bits).split([count, _BLOCK], 1)
    block = (blocks.exp().sum(-1).log_() + block_noise).argmax(-1)  # [rows]
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]  # [rows, _BLOCK]
    return (inside + token_noise).argmax(-1).add_(block, alpha=_BLOCK)


def random_bits(keys: Tensor, count: int) -> Tensor:
    """Compute the first `count` outputs of the generator SplitMix64 from each key: int64, [keys, count]."""
    counters = torch.arange(1, count + 1, device=keys.device)
    bits = keys[:, None] + counters * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift_right(bits, 31)


def gumbel_noise(bits: Tensor) -> Tensor:
    """Turn random int64s into standard Gumbel noise, -log(-log(uniform)), in fp64.

    It takes 52 bits of each, so the noise reaches 36.7 and is finite.
    """
    uniform = _shift_right(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_()


def _signed(unsigned: int) -> int:
    """Return the int64 that has the same bits as an unsigned number whose highest bit is set."""
    return unsigned - 2**64


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """Shift int64s to the right as if they were unsigned, a type for which torch has few operators."""
    return (bits >> places) & (2 ** (64 - places) - 1)


def measure(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Compute each row's log-probability of its token, and its entropy: [rows, 2].

    `logits` is [rows, vocabulary], and `tokens` is [rows].
    """
    log_probs = (logits / temperature).log_softmax(-1)
    entropies = -torch.linalg.vecdot(log_probs.exp(), log_probs)
    return torch.stack([log_probs.gather(1, tokens[:, None])[:, 0], entropies], 1)
