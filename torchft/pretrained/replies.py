"""A model's replies as text: to many prompts at once, shared among the ranks, or to one as it is written."""

import math
import os
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch

from torchft.config import DataConfig
from torchft.data.files import MemorySource, numbered_rows
from torchft.data.prompts import Prompt, PromptReader
from torchft.distributed.device import total_memory
from torchft.distributed.ranks import Ranks
from torchft.errors import UserError
from torchft.kernels.matmul import matmul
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
    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    measured: bool = False  # see Sampling

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", [self.stop] if isinstance(self.stop, str) else list(self.stop or ()))
        rules = {
            "max_tokens must be 1 or more": isinstance(self.max_tokens, int) and self.max_tokens > 0,
            "temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "top_p must be above 0, and at most 1": 0 < self.top_p <= 1,
            "top_k must be 0 or more": isinstance(self.top_k, int) and self.top_k >= 0,
            "stop takes texts that are not empty": all(isinstance(each, str) and each for each in self.stop),
        }
        for rule, is_kept in rules.items():
            if not is_kept:
                raise UserError(rule)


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
    ) -> list[str]:
        return [self.text(each, options) for each in self.complete(prompts, options, seed, on_progress)]

    def complete(
        self,
        prompts: Sequence[list[int]],
        options: Options,
        seed: int | Sequence[int] = 0,
        on_progress: Callable[[float], None] | None = None,
    ) -> list[Request]:
        """The replies as tokens. Every rank gets them all."""
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise UserError(f"there are {len(seeds)} seeds for {len(prompts)} prompts: give one, or one each")
        rank, size, count = self._ranks.rank, self._ranks.size, len(prompts)
        # Neighbours in this order share the most, so they stay on one rank.
        order = sorted(range(count), key=prompts.__getitem__)
        mine = {
            index: self._request(prompts[index], options, seeds[index])
            for index in order[count * rank // size : count * (rank + 1) // size]
        }
        for _ in self._in_step(list(mine.values()), options):
            if on_progress:
                shares = [each.stopped or len(each.reply) / each.max_tokens for each in mine.values()]
                on_progress(count * fmean(shares))
        sent = [(index, replace(each, prompt=[])) for index, each in mine.items()]
        found = dict(chain(*self._ranks.all_gather(sent)))
        self.tokens += sum(len(each.reply) for each in found.values())
        self.cut += sum(not each.stopped for each in found.values())
        return [replace(found[index], prompt=prompt) for index, prompt in enumerate(prompts)]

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

    def _request(self, prompt: list[int], options: Options, seed: int) -> Request:
        room = self._spec.args.max_positions - len(prompt)
        return Request(prompt, min(options.max_tokens, room), derive_seed(int(seed), *prompt))

    def _in_step(self, requests: list[Request], options: Options) -> Iterator[list[Request]]:
        """A sharded model's forward pass is a collective, so a rank that has finished goes on making them."""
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

    def _stops(self, texts: Sequence[str], longest: int, reply: list[int]) -> bool:
        if reply[-1] in self._stop_ids or not texts:
            return reply[-1] in self._stop_ids
        tail = self._spec.tokenizer.decode(reply[-longest - 1 :])  # a token has a byte at the least
        return any(text in tail for text in texts)

    def text(self, request: Request, options: Options) -> str:
        text = self._spec.tokenizer.decode(token for token in request.reply if token not in self._stop_ids)
        return text[: min((text.find(stop) for stop in options.stop if stop in text), default=None)]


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
    form = spec.config.objective_kind.form
    return PromptReader(data, spec.tokenizer, spec.chat, form=form, context=spec.args.max_positions)


def read_prompts(spec: ModelSpec, prompts: Prompts, system: str | None = None) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts must be a list of prompts, and this is a {type(prompts).__name__}")
    # Text and turns have no columns, so neither data.prompt nor a system turn made of columns applies.
    fixed = "".join(turn["content"] for turn in system_turns(spec.config.data, system))
    readers, listed = {True: prompt_reader(spec, system), False: prompt_reader(spec, fixed)}, list(prompts)
    turns = ([{"role": "user", "content": each}] if isinstance(each, str) else each for each in listed)
    records = [each if isinstance(each, Mapping) else {"messages": each} for each in turns]
    rows = zip(listed, numbered_rows([MemorySource("prompts", records)]), strict=True)
    return [readers[isinstance(given, Mapping)].read(*row) for given, row in rows]


def generate(
    model: str | os.PathLike[str] | Llama,
    prompts: Prompts,
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: Sequence[str] = (),
    seed: int | Sequence[int] = 0,
    system: str | None = None,
) -> list[str]:
    """A reply to each prompt: a user's text, a list of turns, or a record as in the training data.

    `model` is what `load_model` takes, or what it returns. A reply depends on its prompt and its seed, so
    for several replies to one prompt, repeat it and give a list of seeds.
    """
    options = Options(max_tokens, temperature, top_p, top_k, stop)
    saved = loaded_from(model) if isinstance(model, torch.nn.Module) else open_saved(model)
    ids = [prompt.ids for prompt in read_prompts(saved.spec, prompts, system)]
    return Generator(saved if isinstance(saved, LoadedModel) else saved.open()).replies(ids, options, seed)


def system_turns(data: DataConfig, system: str | None) -> list[dict[str, str]]:
    """The system turn: the given one, or the one that training used, unless that came from columns."""
    if system is None and data.system:
        parts = list(string.Formatter().parse(data.system))
        if all(column is None for _, column, _, _ in parts):
            system = "".join(text for text, _, _, _ in parts)
    return [{"role": "system", "content": system}] if system else []
