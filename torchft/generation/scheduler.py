"""Generating many sequences at once, with continuous batching."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from torchft.generation.sampling import Sampling, draw_with_generators, draw_with_keys, measure, sample
from torchft.model.head import Matmul
from torchft.model.kv_cache import Span, cached_batch
from torchft.model.replay import recordings_of
from torchft.model.transformer import Llama
from torchft.seeds import derive_seed

MOST_ROWS = {"cpu": 64, "cuda": 256}  # sequences at a time; more are no faster
PREFILL_TOKENS = 2048  # of prompts in one forward pass, by default
GENERATOR_DEVICES = {"cpu"}  # where a call for each row costs little, so each reply has a torch.Generator


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    seed: int = 0
    reply: list[int] = field(default_factory=list)  # as it is generated, with the token that ends it
    stopped: bool = False  # it ended by itself, and was not cut at `max_tokens`
    log_probs: list[float] = field(default_factory=list)  # of the reply's tokens: see Sampling.measured
    entropy: float = 0.0  # summed over them

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.max_tokens


@dataclass(frozen=True)
class Scheduler:
    """A `Scheduler` runs requests through a model, as many at a time as its cache has room for."""

    llama: Llama
    device: torch.device
    cache_tokens: int  # the most that the cache holds. Room is made for one sequence in any case
    prefill_tokens: int = PREFILL_TOKENS
    vocab_size: int | None = None  # the tokenizer's: see `sample`
    matmul: Matmul | None = None  # a faster one, for the output layer

    def run(
        self, requests: Sequence[Request], sampling: Sampling, stops: Callable[[list[int]], bool]
    ) -> Iterator[list[Request]]:
        """Fill in the replies. After each forward pass, yield the requests that have just ended."""
        left = sorted(requests, key=lambda request: -request.most_tokens)
        while left:
            longest, wanted = left[0].most_tokens, min(len(left), MOST_ROWS[self.device.type])
            rows = max(1, min(wanted, self.cache_tokens // longest - 1))
            # All rows are as long as the longest. Where that costs rows, much shorter requests go later.
            count = len(left) if rows == wanted else sum(2 * each.most_tokens > longest for each in left)
            group, left = left[: max(count, rows)], left[max(count, rows) :]
            yield from _Batch(self, group, rows).run(sampling, stops)
            if left and self.device.type == "cuda":
                torch.cuda.empty_cache()  # the next cache has another shape, and may not fit in these blocks


class _Batch:
    """The running requests fill the cache's first rows, in order and with no gap."""

    def __init__(self, scheduler: Scheduler, requests: list[Request], rows: int) -> None:
        llama, device, matmul = scheduler.llama, scheduler.device, scheduler.matmul
        self._rows, self._prompt_tokens, self._device = rows, scheduler.prefill_tokens, device
        self._llama, self._matmul, self._vocab_size = llama, matmul, scheduler.vocab_size
        self._logits = partial(llama, objective=lambda _, head: head.logits(matmul))
        longest = max(request.most_tokens for request in requests)
        self._cache = llama.execution.kernels.cache(llama.args, rows, longest, device)
        # A GPU's allocator would hold on to every size that the cache outgrew, so there it starts whole.
        starts_whole = device.type == "cuda" and (rows + 1) * longest <= scheduler.cache_tokens
        self._cache.reserve(longest if starts_whole else max(len(request.prompt) for request in requests))
        # In this order, each prompt shares the most with the one before.
        self._waiting = deque(sorted(requests, key=lambda request: request.prompt))
        self._running: list[Request] = []
        self._last_prompt: list[int] = []  # as far as it is computed
        self._last_length, self._long_after = 0, llama.args.long_rope_after or math.inf
        self._recordings = recordings_of(llama, device)
        self._generators: dict[Request, torch.Generator] = {}

    def run(self, sampling: Sampling, stops: Callable[[list[int]], bool]) -> Iterator[list[Request]]:
        while self._waiting or self._running:
            # A pass over prompts holds up all the running sequences, so it waits for a few free rows.
            free = self._rows - len(self._running)
            admits = self._waiting and free >= min(max(self._rows // 16, 1), len(self._waiting))
            with torch.no_grad():
                logits = self._prefill() if admits else self._decode()
                advanced = self._running[len(self._running) - len(logits) :]
                tokens = sample(logits, sampling, partial(self._draw, advanced), self._vocab_size)
                results = tokens[:, None]
                if sampling.measured:  # in one tensor with the tokens, so that the host waits once
                    measures = measure(logits, tokens, sampling.temperature)
                    results = torch.cat([results.double(), measures.double()], 1)
            for request, (token, *measured) in zip(advanced, results.tolist(), strict=True):
                request.reply.append(int(token))
                request.stopped = stops(request.reply)
                if measured:
                    log_prob, entropy = measured
                    request.log_probs.append(log_prob)
                    request.entropy += entropy
            ended = [each for each in advanced if each.stopped or len(each.reply) == each.max_tokens]
            for request in reversed(ended):
                self._generators.pop(request, None)
                self._free(self._running.index(request))
            self._restart_if_long(advanced)
            yield ended

    def _draw(self, requests: list[Request], scores: Tensor) -> Tensor:
        """Each request's next token. Its noise depends on nothing but its seed and its number of tokens."""
        if self._device.type not in GENERATOR_DEVICES:
            return draw_with_keys([derive_seed(each.seed, len(each.reply)) for each in requests], scores)
        for request in requests:
            if request not in self._generators:
                self._generators[request] = torch.Generator(self._device).manual_seed(request.seed)
        return draw_with_generators([self._generators[request] for request in requests], scores)

    def _restart_if_long(self, advanced: list[Request]) -> None:
        """All keys change when a sequence outgrows LongRoPE's short factors, so it is a prompt again."""
        for request in advanced:
            if len(request.prompt) + len(request.reply) - 1 == self._long_after and request in self._running:
                self._free(self._running.index(request))
                self._waiting.append(request)

    def _free(self, row: int) -> None:
        last = self._running.pop()
        if row < len(self._running):
            self._running[row] = last
            self._cache.move(len(self._running), row)

    def _prefill(self) -> Tensor:
        """Start waiting requests, and give the logits of their first tokens. A long prompt takes several."""
        spans, tokens, positions, lengths = [], list[int](), list[int](), list[int]()
        before = len(self._running)
        while self._waiting and len(self._running) < self._rows and len(tokens) < self._prompt_tokens:
            prompt = self._waiting[0].prompt + self._waiting[0].reply
            self._cache.reserve(len(prompt))
            if (len(prompt) > self._long_after) != (self._last_length > self._long_after):
                self._last_prompt = []
            start = _common_length(prompt[:-1], self._last_prompt)  # the last token's logits are needed
            stop = min(len(prompt), start + self._prompt_tokens - len(tokens))
            spans.append(Span(start, stop, len(self._running) if stop == len(prompt) else None))
            if stop == len(prompt):
                self._running.append(self._waiting.popleft())
            tokens += prompt[start:stop]
            positions += range(start, stop)
            lengths += [len(prompt)] * (stop - start)
            self._last_prompt, self._last_length = prompt[:stop], len(prompt)
        ends = np.array(list(accumulate(span.stop - span.start for span in spans)))
        batch = replace(cached_batch(tokens, positions, ends - 1), lengths=torch.tensor(lengths))
        batch = batch.to(self._device)
        return self._logits(batch, states=self._cache.for_prompts(spans))[: len(self._running) - before]

    def _decode(self) -> Tensor:
        """The logits of every running request's next token."""
        tokens = [request.reply[-1] for request in self._running]
        positions = [len(request.prompt) + len(request.reply) - 1 for request in self._running]
        self._cache.reserve(max(positions) + 1)
        caches = self._cache.for_decoding(positions)
        if self._recordings:
            head = self._recordings.decode(self._llama, tokens, positions, caches)
            return head.logits(self._matmul)[: len(tokens)]
        batch = cached_batch(tokens, positions, np.arange(len(tokens)))
        return self._logits(batch.to(self._device), states=caches)


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
