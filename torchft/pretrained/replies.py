"""A model's replies as text: to many prompts at once, shared among the ranks, or to one as it is written."""

import math
import os
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch

from torchft.config import DataConfig
from torchft.data.files import MemorySource, numbered_rows, table_rows
from torchft.data.prompts import Prompt, PromptReader
from torchft.distributed.device import total_memory
from torchft.distributed.ranks import Ranks
from torchft.errors import UserError
from torchft.kernels.matmul import matmul
from torchft.metrics.answers import has_reasoning_tag
from torchft.metrics.replies import REASONING_TOKENS, USUAL_TOKENS, Reply, default_max_tokens
from torchft.model.generation import Budget, Request, run_requests
from torchft.model.kv_cache import bytes_per_token
from torchft.model.sampling import Sampling
from torchft.model.transformer import Llama
from torchft.pretrained.saved_model import LoadedModel, loaded_from, open_saved
from torchft.pretrained.spec import ModelSpec
from torchft.seeds import derive_seed

# A user's text, a list of turns, or a record as in the training data.
Prompts = Iterable[str | Sequence[Mapping[str, Any]] | Mapping[str, Any]]


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None  # None is for `with_limit` to fill in
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    measured: bool = False  # see Sampling

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", [self.stop] if isinstance(self.stop, str) else list(self.stop or ()))
        limit = self.max_tokens
        rules = {
            "max_tokens must be 1 or more": limit is None or (isinstance(limit, int) and limit > 0),
            "temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "top_p must be above 0, and at most 1": 0 < self.top_p <= 1,
            "top_k must be 0 or more": isinstance(self.top_k, int) and self.top_k >= 0,
            "stop takes texts that are not empty": all(isinstance(each, str) and each for each in self.stop),
        }
        for rule, is_kept in rules.items():
            if not is_kept:
                raise UserError(rule)


def longest_reply(spec: ModelSpec, references: Iterable[str | None]) -> int:
    """The tokens of the longest of some records' own replies."""
    return max((len(spec.tokenizer.encode(text)) for text in references if text), default=0)


def with_limit(options: Options, spec: ModelSpec, longest: int = 0, least: int = USUAL_TOKENS) -> Options:
    """The options, with a limit on tokens that suits the model and the `longest_reply` if they have none."""
    if options.max_tokens is not None:
        return options
    config, templates = spec.config, spec.tokenizer.templates.values()
    if config.needs.sampling:
        least = max(least, config.needs.sampling.max_tokens)
    if any(map(has_reasoning_tag, templates)) and config.model.template_args.get("enable_thinking", True):
        least = max(least, REASONING_TOKENS)
    return replace(options, max_tokens=default_max_tokens(longest, least))


class ReplySeeds:
    """Seeds for a series of prompts, from one seed: a prompt that comes again gets another.

    They do not depend on the other prompts, or on the order.
    """

    def __init__(self, seed: int) -> None:
        self._seed, self._seen = int(seed), Counter[int]()

    def next_for(self, prompt: list[int]) -> int:
        key = derive_seed(*prompt)
        repeat = self._seen[key]
        self._seen[key] += 1
        return derive_seed(self._seed, "repeat", repeat) if repeat else self._seed


class Generator:
    """`ranks` call its methods together, with the same arguments. `check_stop` may raise, on all of them."""

    def __init__(
        self,
        loaded: LoadedModel,
        budget: Budget | None = None,
        ranks: Ranks | None = None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._model, self._spec, self._device = loaded.model, loaded.spec, loaded.device
        self._budget, self._ranks = budget or _spare_budget(loaded), ranks or Ranks(alone=True)
        self._check_stop, self._stop_ids = check_stop, set(loaded.spec.stop_ids)
        self.tokens = self.cut = 0  # of all replies so far: their tokens, and how many reached the limit

    def replies(
        self,
        prompts: Sequence[list[int]],
        options: Options,
        seed: int | Sequence[int] = 0,
        on_progress: Callable[[float], None] | None = None,
    ) -> list[Reply]:
        return [self.text(each, options) for each in self.complete(prompts, options, seed, on_progress)]

    def complete(
        self,
        prompts: Sequence[list[int]],
        options: Options,
        seed: int | Sequence[int] = 0,
        on_progress: Callable[[float], None] | None = None,
    ) -> list[Request]:
        """The replies as tokens. Every rank gets them all."""
        mine = self._my_requests(prompts, options, seed)
        for _ in self._in_step(list(mine.values()), options):
            _report(mine, len(prompts), on_progress)
        found = self._gather(mine)
        return [replace(found[index], prompt=prompt) for index, prompt in enumerate(prompts)]

    def as_finished(
        self,
        prompts: Sequence[list[int]],
        options: Options,
        seed: int | Sequence[int] = 0,
        on_progress: Callable[[float], None] | None = None,
    ) -> Iterator[dict[int, Request]]:
        """As `complete`, but it yields the replies that have just ended, by index and without prompts."""
        mine = self._my_requests(prompts, options, seed)
        indexes = {request: index for index, request in mine.items()}
        for ended in self._in_step(list(mine.values()), options):
            _report(mine, len(prompts), on_progress)
            if self._ranks.any(bool(ended))[0]:
                yield self._gather({indexes[request]: request for request in ended})

    def stream(self, prompt: list[int], options: Options, seed: int) -> Iterator[str]:
        """One reply, piece by piece."""
        request, shown = self._request(prompt, options, seed), ""
        starts = tuple(stop[:length] for stop in options.stop for length in range(1, len(stop)))
        for ended in self._in_step([request], options):
            text = self.text(request, options)
            # A token may be only a part of a character, or the start of a stop string.
            if ended or not text.endswith(("\ufffd", *starts)):
                yield text[len(shown) :]
                shown = text
        self.cut += not request.stopped

    def _my_requests(
        self, prompts: Sequence[list[int]], options: Options, seed: int | Sequence[int]
    ) -> dict[int, Request]:
        """This rank's share of the prompts, by index."""
        seeds = list(seed if isinstance(seed, Iterable) else map(ReplySeeds(seed).next_for, prompts))
        if len(seeds) != len(prompts):
            raise UserError(f"there are {len(seeds)} seeds for {len(prompts)} prompts: give one, or one each")
        rank, size, count = self._ranks.rank, self._ranks.size, len(prompts)
        # Neighbours in this order share the most, so they stay on one rank.
        order = sorted(range(count), key=prompts.__getitem__)
        return {
            index: self._request(prompts[index], options, seeds[index])
            for index in order[count * rank // size : count * (rank + 1) // size]
        }

    def _gather(self, ended: Mapping[int, Request]) -> dict[int, Request]:
        """The requests that have ended on any rank, without their prompts."""
        sent = [(index, replace(each, prompt=[])) for index, each in ended.items()]
        found = dict(chain(*self._ranks.all_gather(sent)))
        self.tokens += sum(len(each.reply) for each in found.values())
        self.cut += sum(not each.stopped for each in found.values())
        return found

    def _request(self, prompt: list[int], options: Options, seed: int) -> Request:
        room = self._spec.args.max_positions - len(prompt)
        return Request(prompt, min(options.max_tokens or USUAL_TOKENS, room), derive_seed(int(seed), *prompt))

    def _in_step(self, requests: list[Request], options: Options) -> Iterator[list[Request]]:
        """Yield the requests that have ended after each forward pass, as often on every rank.

        A sharded model's forward pass is a collective, so a rank that has finished goes on making them.
        """
        sampling = Sampling(
            options.temperature,
            options.top_p,
            options.top_k,
            options.measured,
            self._spec.tokenizer.vocab_size,
        )
        stops = partial(
            self._stops, options.stop, max((len(each.encode()) for each in options.stop), default=0)
        )
        passes, left = (
            run_requests(self._model, requests, sampling, stops, self._budget, self._device, matmul),
            len(requests),
        )
        while self._ranks.any(left > 0)[0]:
            self._check_stop()
            if left:
                left -= len(ended := next(passes))
                yield ended
            else:
                with torch.no_grad():
                    self._model.logits([0])
                yield []

    def _stops(self, texts: Sequence[str], longest: int, reply: list[int]) -> bool:
        if reply[-1] in self._stop_ids or not texts:
            return reply[-1] in self._stop_ids
        tail = self._spec.tokenizer.decode(reply[-longest - 1 :])  # a token has a byte at the least
        return any(text in tail for text in texts)

    def text(self, request: Request, options: Options) -> Reply:
        text = self._spec.tokenizer.decode(token for token in request.reply if token not in self._stop_ids)
        end = min((text.find(stop) for stop in options.stop if stop in text), default=None)
        return Reply(text[:end], "stop" if request.stopped else "length")


def _report(mine: Mapping[int, Request], count: int, on_progress: Callable[[float], None] | None) -> None:
    """Estimate from this rank's requests how many of `count` prompts are done."""
    if on_progress and mine:
        on_progress(count * fmean(x.stopped or len(x.reply) / x.max_tokens for x in mine.values()))


def _spare_budget(loaded: LoadedModel) -> Budget:
    """Outside a run there is no plan. The cache may take half of what the weights leave."""
    model, config = loaded.model, loaded.spec.config
    memory = total_memory(loaded.device, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    spare = memory - sum(weight.nbytes for weight in model.parameters())
    tokens = spare // 2 // bytes_per_token(model.args, model.lm_head.weight.dtype)
    return Budget(config.eval.cache_tokens or tokens)


def prompt_reader(spec: ModelSpec, system: str | None = None) -> PromptReader:
    """`system` replaces data.system."""
    data = spec.config.data
    if system is not None:
        data = data.model_copy(update={"system": system.replace("{", "{{").replace("}", "}}") or None})
    form = spec.config.needs.form
    return PromptReader(data, spec.tokenizer, spec.chat, form=form, context=spec.args.max_positions)


def read_prompts(spec: ModelSpec, prompts: Prompts, system: str | None = None) -> list[Prompt]:
    prompts = table_rows(prompts)
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts must be a list of prompts, and this is a {type(prompts).__name__}")
    # Text and turns have no columns, so neither data.prompt nor a system turn made of columns applies.
    fixed = "".join(turn["content"] for turn in system_turns(spec.config.data, system))
    readers, listed = {True: prompt_reader(spec, system), False: prompt_reader(spec, fixed)}, list(prompts)
    turns = ([{"role": "user", "content": each}] if isinstance(each, str) else each for each in listed)
    records = [each if isinstance(each, Mapping) else {"messages": each} for each in turns]
    rows = zip(listed, numbered_rows([MemorySource("prompts", records)]), strict=True)
    return [readers[isinstance(given, Mapping)].read(*row, check_columns=True) for given, row in rows]


def generate(
    model: str | os.PathLike[str] | Llama,
    prompts: Prompts,
    *,
    max_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: Sequence[str] = (),
    seed: int | Sequence[int] = 0,
    system: str | None = None,
) -> list[Reply]:
    """A reply to each prompt: a user's text, a list of turns, or a record as in the training data.

    `model` is what `load_model` takes, or what it returns. A prompt that is repeated is sampled afresh each
    time. Each reply is a `str` that also has a `finish_reason`: "stop", or "length" if it was cut.
    """
    options = Options(max_tokens, temperature, top_p, top_k, stop)
    saved = loaded_from(model) if isinstance(model, torch.nn.Module) else open_saved(model)
    ids, options = prepare_prompts(saved.spec, prompts, system, options)
    return Generator(saved if isinstance(saved, LoadedModel) else saved.open()).replies(ids, options, seed)


def prepare_prompts(
    spec: ModelSpec, prompts: Prompts, system: str | None, options: Options
) -> tuple[list[list[int]], Options]:
    """The tokens of a program's prompts, and its options with a limit that suits them."""
    read = read_prompts(spec, prompts, system)
    longest = longest_reply(spec, (prompt.reference for prompt in read))
    return [prompt.ids for prompt in read], with_limit(options, spec, longest)


def system_turns(data: DataConfig, system: str | None) -> list[dict[str, str]]:
    """The system turn: the given one, or the one that training used, unless that came from columns."""
    if system is None and data.system:
        parts = list(string.Formatter().parse(data.system))
        if all(column is None for _, column, _, _ in parts):
            system = "".join(text for text, _, _, _ in parts)
    return [{"role": "system", "content": system}] if system else []
