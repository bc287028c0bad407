"""Generating many sequences at once, with continuous batching: a request starts when a row falls free."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from torchft.generation.cache import Cache, CacheBudget
from torchft.generation.prefixes import PrefixReuse, PromptKeys
from torchft.generation.sampling import Sampling, draw_with_generators, draw_with_keys, measure, sample
from torchft.model.batch import MicroBatch
from torchft.model.head import Matmul
from torchft.model.replay import recordings_of
from torchft.model.state import BoundState, Span, cached_batch
from torchft.model.transformer import Llama
from torchft.seeds import derive_seed

MOST_ROWS = {"cpu": 64, "cuda": 256}  # sequences at a time; more are no faster
PREFILL_TOKENS = 2048  # of prompts in one forward pass, by default
GENERATOR_DEVICES = {"cpu"}  # where a call for each row costs little, so each reply has a torch.Generator

HasEnded = Callable[[list[int]], bool]  # whether a reply ends by itself with its newest token


@dataclass(eq=False)
class Request:
    """A `Request` is a prompt to be answered. The scheduler fills in its reply."""

    prompt: list[int]
    max_tokens: int
    seed: int = 0
    share_keys: list[int] | None = None  # one for each token of the prompt: see TokenSequence.share_keys
    reply: list[int] = field(default_factory=list)  # as it is generated, with the token that ends it
    stopped: bool = False  # it ended by itself, and was not cut at `max_tokens`
    log_probs: list[float] = field(default_factory=list)  # of the reply's tokens: see Sampling.measured
    entropy: float = 0.0  # summed over them

    @property
    def length(self) -> int:
        """The tokens of the prompt and of the reply so far."""
        return len(self.prompt) + len(self.reply)

    @property
    def most_tokens(self) -> int:
        """The length that the request may reach."""
        return len(self.prompt) + self.max_tokens

    @property
    def keys(self) -> list[int]:
        """The share keys of the prompt and of the reply so far."""
        return (self.prompt if self.share_keys is None else self.share_keys) + self.reply


@dataclass(frozen=True)
class Scheduler:
    """A `Scheduler` runs requests through a model, as many at a time as its cache has room for."""

    llama: Llama
    device: torch.device
    budget: CacheBudget  # room is made for one sequence in any case
    prefill_tokens: int = PREFILL_TOKENS
    vocab_size: int | None = None  # the tokenizer's: see `sample`
    matmul: Matmul | None = None  # a faster one, for the output layer

    def run(
        self, requests: Sequence[Request], sampling: Sampling, has_ended: HasEnded
    ) -> Iterator[list[Request]]:
        """Fill in the requests' replies. After each forward pass, yield the requests that have just ended."""
        left = sorted(requests, key=lambda request: -request.most_tokens)
        while left:
            longest = left[0].most_tokens
            wanted_rows = min(len(left), MOST_ROWS[self.device.type])
            rows = max(1, min(wanted_rows, self.budget.rows(longest)))
            count = len(left)
            if rows < wanted_rows:
                # All rows are as long as the longest, so much shorter requests get a cache of their own.
                count = max(rows, sum(2 * request.most_tokens > longest for request in left))
            yield from _Batch(self, left[:count], rows).run(sampling, has_ended)
            left = left[count:]
            if left and self.device.type == "cuda":
                torch.cuda.empty_cache()  # the next cache has another shape, and may not fit in these blocks


class _Batch:
    """A `_Batch` runs some requests on one cache, which has `rows` rows.

    The running requests fill the cache's first rows, in order and with no gap.
    """

    def __init__(self, scheduler: Scheduler, requests: list[Request], rows: int) -> None:
        self._scheduler = scheduler
        self._llama = scheduler.llama
        self._device = scheduler.device
        self._rows = rows
        self._long_after = self._llama.args.long_rope_after or math.inf
        self._recordings = recordings_of(self._llama, self._device)

        longest = max(request.most_tokens for request in requests)
        self._cache = Cache(self._llama, rows, longest, self._device)
        # A GPU's allocator would hold on to every size that the cache outgrew, so there it starts whole.
        starts_whole = self._device.type == "cuda" and rows <= scheduler.budget.rows(longest)
        self._cache.reserve(longest if starts_whole else max(len(request.prompt) for request in requests))
        self._prefixes = PrefixReuse(self._cache.can_rewind)

        # In this order, each prompt shares the most with the one before.
        self._waiting = deque(sorted(requests, key=lambda request: request.keys))
        self._running: list[Request] = []
        self._generators: dict[Request, torch.Generator] = {}

    def run(self, sampling: Sampling, has_ended: HasEnded) -> Iterator[list[Request]]:
        """Make forward passes until all requests have ended. After each, yield those that just have."""
        while self._waiting or self._running:
            with torch.no_grad():
                logits = self._prefill() if self._admits_prompts() else self._decode()
                advanced = self._running[len(self._running) - len(logits) :]
                self._append_tokens(advanced, logits, sampling)
            for request in advanced:
                request.stopped = has_ended(request.reply)
            ended = [each for each in advanced if each.stopped or len(each.reply) == each.max_tokens]
            for request in reversed(ended):
                self._generators.pop(request, None)
                self._free_row(request)
            self._restart_if_long(advanced)
            yield ended

    def _admits_prompts(self) -> bool:
        """Return whether the next pass is over prompts.

        Such a pass holds up all the running sequences, so it waits until a few rows are free.
        """
        enough = min(max(self._rows // 16, 1), len(self._waiting))
        return bool(self._waiting) and self._rows - len(self._running) >= enough

    def _prefill(self) -> Tensor:
        """Make a pass over waiting prompts, and return the logits, [started, vocabulary], of those it ends.

        Those requests are running from then on. A long prompt takes several passes.
        """
        spans: list[Span] = []
        tokens: list[int] = []
        positions: list[int] = []
        lengths: list[int] = []  # of each token's whole sequence, which LongRoPE depends on
        last_tokens: list[int] = []  # the index of each span's last token
        running_before = len(self._running)
        while self._waiting and len(self._running) < self._rows:
            room = self._scheduler.prefill_tokens - len(tokens)
            if room <= 0:
                break
            request = self._waiting[0]
            self._cache.reserve(request.length)
            later = map(self._prompt_keys, islice(self._waiting, 1, None))
            span = self._prefixes.next_span(self._prompt_keys(request), room, len(self._running), later)
            if span.row is not None:
                self._running.append(self._waiting.popleft())
            spans.append(span)
            tokens += (request.prompt + request.reply)[span.start : span.stop]
            positions += range(span.start, span.stop)
            lengths += [request.length] * (span.stop - span.start)
            last_tokens.append(len(tokens) - 1)
        batch = replace(cached_batch(tokens, positions, np.array(last_tokens)), lengths=torch.tensor(lengths))
        return self._logits(batch, self._cache.for_prompts(spans))[: len(self._running) - running_before]

    def _decode(self) -> Tensor:
        """Make a pass over each running request's newest token. Returns the logits, [running, vocabulary]."""
        tokens = [request.reply[-1] for request in self._running]
        positions = [request.length - 1 for request in self._running]
        self._cache.reserve(max(positions) + 1)
        states = self._cache.for_decoding(positions)
        if self._recordings:
            head = self._recordings.decode(self._llama, tokens, positions, states)
            return head.logits(self._scheduler.matmul)[: len(tokens)]
        return self._logits(cached_batch(tokens, positions, np.arange(len(tokens))), states)

    def _logits(self, batch: MicroBatch, states: Sequence[BoundState]) -> Tensor:
        matmul = self._scheduler.matmul
        return self._llama(
            batch.to(self._device), objective=lambda _, head: head.logits(matmul), states=states
        )

    def _prompt_keys(self, request: Request) -> PromptKeys:
        return PromptKeys(request.keys, is_long=request.length > self._long_after)

    def _append_tokens(self, requests: list[Request], logits: Tensor, sampling: Sampling) -> None:
        """Choose each request's next token from its row of `logits`, and add it to its reply."""
        tokens = sample(logits, sampling, partial(self._draw, requests), self._scheduler.vocab_size)
        if not sampling.measured:
            for request, token in zip(requests, tokens.tolist(), strict=True):
                request.reply.append(token)
            return
        # The measures go in one tensor with the tokens, so that the host waits for the device once.
        measures = measure(logits, tokens, sampling.temperature)
        results = torch.cat([tokens[:, None].double(), measures.double()], 1)
        for request, (token, log_prob, entropy) in zip(requests, results.tolist(), strict=True):
            request.reply.append(int(token))
            request.log_probs.append(log_prob)
            request.entropy += entropy

    def _draw(self, requests: list[Request], scores: Tensor) -> Tensor:
        """Draw each request's next token, with noise that depends only on its seed and its reply's length."""
        if self._device.type not in GENERATOR_DEVICES:
            return draw_with_keys([derive_seed(each.seed, len(each.reply)) for each in requests], scores)
        for request in requests:
            if request not in self._generators:
                self._generators[request] = torch.Generator(self._device).manual_seed(request.seed)
        return draw_with_generators([self._generators[request] for request in requests], scores)

    def _restart_if_long(self, advanced: list[Request]) -> None:
        """Make a prompt again of each request that has just outgrown LongRoPE's short factors.

        All of its positions turn otherwise from then on, so its state is of no more use.
        """
        for request in advanced:
            if request.length - 1 == self._long_after and request in self._running:
                self._free_row(request)
                self._waiting.append(request)

    def _free_row(self, request: Request) -> None:
        """Take a request out of the running ones. The last of them moves into its row, to leave no gap."""
        row = self._running.index(request)
        last = self._running.pop()
        if last is not request:
            self._running[row] = last
            self._cache.move(len(self._running), row)
