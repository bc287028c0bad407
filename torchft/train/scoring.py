"""Task metrics: the model answers the held-out records, and scorers judge the replies."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

from torchft.config import Config
from torchft.config.section import scorer_name
from torchft.data.dataset import Dataset, Datasets
from torchft.data.prompts import Prompt
from torchft.distributed.ranks import Ranks
from torchft.errors import ConfigError, DataError
from torchft.metrics.replies import USUAL_TOKENS, WORKING_TOKENS, Reply, with_reply
from torchft.metrics.scorers import Rewards, Scorer, open_scorers
from torchft.pretrained.replies import Generator, Options, longest_reply, prompt_reader, with_limit
from torchft.pretrained.spec import ModelSpec
from torchft.train.user_code import call_stoppably

logger = logging.getLogger(__name__)

_SCORED_AT_ONCE = 16  # by each rank, before it hears of another rank's failure
_IS_LOWER_BETTER = re.compile(r"(?!loss(_|$))(.*_)?(loss|error|mse|rmse|mae|nll|kl|perplexity)(_.*)?")


class Scoring:
    """Making one runs the scorers' files, and refuses records that cannot be scored."""

    def __init__(
        self,
        spec: ModelSpec,
        sets: Mapping[str, Dataset],
        rewards: Rewards | None = None,
        begun: bool = False,
    ) -> None:
        """A single set may have the name "". `begun` says that a run is resumed."""
        config, reader = spec.config.eval, prompt_reader(spec)
        self._scorers = {scorer.name: scorer for scorer in open_scorers(config.metrics)}
        if rewards and (taken := self._scorers.keys() & {"reward", *rewards.scorers}):
            raise ConfigError(f"eval.metrics: the name {min(taken)} is taken by grpo.rewards. Rename it")
        self._scorers |= rewards.scorers if rewards else {}
        self._rewards = rewards
        self._sets = [name for name in sets if name]
        metrics = [*self._scorers, *["reward"] * bool(rewards)]
        fields = Counter(metric_name(each, name) for each in metrics for name in ["", *self._sets])
        if twice := [field for field, count in fields.items() if count > 1]:
            raise ConfigError(f"eval_{twice[0]} would be two figures: rename a scorer, or a set of data.eval")
        self._prompts = [(name, reader.read(*row)) for name, data in sets.items() for row in data.rows()]
        prompts = [prompt for _, prompt in self._prompts]
        check_references(self._scorers.values(), prompts, "held-out", begun)
        longest = longest_reply(spec, (prompt.reference for prompt in prompts))
        least = WORKING_TOKENS if any(x.expects_working for x in self._scorers.values()) else USUAL_TOKENS
        self._options = with_limit(Options(config.max_tokens, stop=config.stop), spec, longest, least)
        if config.max_tokens is not None and longest > config.max_tokens:
            logger.warning(
                f"the longest held-out reply has {longest:,} tokens, and the model's are cut at "
                f"eval.max_tokens, {config.max_tokens}. Raise it, or the scores will be too low"
            )

    def __len__(self) -> int:
        return len(self._prompts)

    def answer(self, generator: Generator, on_progress: Callable[[float], None] | None = None) -> list[Reply]:
        ids = [prompt.ids for _, prompt in self._prompts]
        replies = generator.replies(ids, self._options, 0, on_progress)
        if cut := sum(reply.is_cut for reply in replies):
            logger.info(
                f"{cut:,} of the {len(self):,} held-out replies were cut at {self._options.max_tokens:,} "
                "tokens (eval.max_tokens), or where the model's context ends"
            )
        return replies

    def score(
        self, replies: list[Reply], ranks: Ranks, check_stop: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The mean scores, over all and for each named set; and each record with its reply and scores."""
        found = score_replies(
            self._scorers, [prompt for _, prompt in self._prompts], replies, ranks, check_stop
        )
        if self._rewards:
            found = list(map(self._rewards.with_total, found))
        rows = [(name, prompt, found[index]) for index, (name, prompt) in enumerate(self._prompts)]
        means = {
            metric_name(metric, wanted): fmean(
                scores[metric] for name, _, scores in rows if wanted in ("", name)
            )
            for metric in found[0]
            for wanted in ["", *self._sets]
        }
        lines = [
            with_reply(prompt.record, reply=reply, scores=scores, **({"set": name} if name else {}))
            for (name, prompt, scores), reply in zip(rows, replies, strict=True)
        ]
        return means, lines


def check_references(scorers: Iterable[Scorer], prompts: Iterable[Prompt], kind: str, begun: bool) -> None:
    """Refuse records whose own reply a scorer cannot compare with. `prompts` are read only for those."""
    comparing = [scorer for scorer in scorers if scorer.compares]
    references = [(prompt.place, prompt.answers) for prompt in prompts] if comparing else []
    for scorer in comparing:
        for place, answers in references:
            scorer.check(place, answers)
        if places := [place for place, answers in references if scorer.cannot_match(answers)]:
            fault = (
                f"{len(places):,} of the {len(references):,} {kind} answers are no plain number, so "
                f"{scorer.name} cannot score them. The first is {places[0]}. For formulas, use math"
            )
            if not begun:
                raise DataError(f"{fault}, and for words exact_match")
            logger.warning(f"{fault}. This run has begun, so it goes on, and they score 0")


def score_replies(
    scorers: Mapping[str, Scorer],
    prompts: Sequence[Prompt],
    replies: Sequence[str],
    ranks: Ranks,
    check_stop: Callable[[], None] = lambda: None,
) -> list[dict[str, float]]:
    """Each reply is scored on one rank, so all agree even where a scorer would not repeat itself."""
    mine, stride = [], _SCORED_AT_ONCE * ranks.size

    def score_share(start: int) -> None:
        for index in range(start + ranks.rank, min(start + stride, len(replies)), ranks.size):
            prompt, reply = prompts[index], str(replies[index])
            scores = {
                name: each(prompt.place, reply, prompt.record, prompt.answers, prompt.in_reasoning)
                for name, each in scorers.items()
            }
            mine.append((index, scores))

    for start in range(0, len(replies), stride):
        call_stoppably(partial(score_share, start), ranks, check_stop)  # it may ask a judge, or run a program
    found = dict(chain(*ranks.all_gather(mine)))
    return [found[index] for index in range(len(replies))]


def check_eval_settings(config: Config, datasets: Datasets, figures: Sequence[str]) -> None:
    """`figures` are the objective's own. A program's objective has none until its first evaluation."""
    settings, default = config.eval, config.needs.best
    asked = {"metrics": settings.metrics, "best": settings.best != default, "patience": settings.patience}
    for key, value in asked.items():
        if value and datasets.eval is None:
            raise ConfigError(f"eval.{key} needs held-out data: set data.eval or data.eval_fraction")
    scorers = list(map(scorer_name, settings.metrics))
    scores = [metric_name(each, name) for each in scorers for name in ["", *datasets.eval_names]]
    refuse_shared_names(figures, scores)
    if figures:
        # Rewards are scores, which each set has. Of a loss's figures, it has only the loss.
        by_set = figures if config.needs.sampling else figures[:1]
        names = [metric_name(each, name) for each in by_set for name in ["", *datasets.eval_names]]
        check_best(settings.best, [*names, *scores, *(each for each in figures if each not in names)])
    elif settings.best not in scores and _IS_LOWER_BETTER.fullmatch(settings.best):
        raise ConfigError(
            f"eval.best is {settings.best}, where lower seems better. Only a figure whose name starts with "
            f"loss is taken so: call it loss_{settings.best} in the objective and in eval.best"
        )


def check_best(best: str, measured: Sequence[str]) -> None:
    if best not in measured:
        raise ConfigError(
            f"eval.best is {best}, which this run does not measure. Choose one of "
            f"{', '.join(measured)}, or add its scorer to eval.metrics"
        )


def refuse_shared_names(figures: Iterable[str], scores: Iterable[str]) -> None:
    """A score must not take the place of one of the objective's own figures."""
    if shared := set(figures) & set(scores):
        raise ConfigError(
            f"eval_{min(shared)} would be two figures, the objective's and a scorer's: rename the scorer"
        )


def metric_name(metric: str, set_name: str) -> str:
    return f"{metric}_{set_name}" if set_name else metric
