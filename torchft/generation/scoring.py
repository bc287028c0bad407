"""Task metrics: the model answers the held-out records, and scorers judge the replies."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

from torchft.config.sections import EvalConfig
from torchft.data.dataset import Dataset
from torchft.data.prompts import Prompt
from torchft.distributed.ranks import Ranks
from torchft.errors import ConfigError, DataError
from torchft.generation.generator import Generator, OnProgress
from torchft.generation.limits import USUAL_TOKENS, WORKING_TOKENS, longest_reply, with_limit
from torchft.generation.prompts import prompt_reader
from torchft.generation.sampling import Sampling
from torchft.generation.scorers import Rewards, Scorer, open_scorers
from torchft.generation.text_spec import TextSpec
from torchft.generation.user_code import call_stoppably
from torchft.metrics.replies import Reply, with_reply

logger = logging.getLogger(__name__)

_SCORED_AT_ONCE = 16  # replies that each rank scores, before it hears of another rank's failure


class Scoring:
    """A `Scoring` holds the held-out prompts, and the scorers that judge a model's replies to them.

    The scorers are those of eval.metrics, and the objective's `rewards`. `sets` are the held-out datasets by
    name, and a single set may have the name "". Making a `Scoring` runs the scorers' files, and refuses
    records that cannot be scored. `begun` says that a run is resumed: see `check_references`.
    """

    def __init__(
        self,
        text_spec: TextSpec,
        config: EvalConfig,
        sets: Mapping[str, Dataset],
        rewards: Rewards | None = None,
        begun: bool = False,
    ) -> None:
        self._rewards = rewards
        self._set_names = [name for name in sets if name]
        self._scorers = {scorer.name: scorer for scorer in open_scorers(config.metrics)}
        if rewards:
            if taken := self._scorers.keys() & {"reward", *rewards.scorers}:
                raise ConfigError(f"eval.metrics: the name {min(taken)} is taken by {rewards.key}. Rename it")
            self._scorers |= rewards.scorers
        self._refuse_repeated_metrics()

        reader = prompt_reader(text_spec)
        self._prompts: list[Prompt] = []
        self._set_of_prompt: list[str] = []
        for set_name, dataset in sets.items():
            for place, row in dataset.rows():
                self._prompts.append(reader.read(place, row))
                self._set_of_prompt.append(set_name)
        check_references(self._scorers.values(), self._prompts, "held-out", begun)

        longest = longest_reply(text_spec, (prompt.reference for prompt in self._prompts))
        least = WORKING_TOKENS if any(x.expects_working for x in self._scorers.values()) else USUAL_TOKENS
        self._sampling = with_limit(Sampling(config.max_tokens, stop=config.stop), text_spec, longest, least)
        if config.max_tokens is not None and longest > config.max_tokens:
            logger.warning(
                f"the longest held-out reply has {longest:,} tokens, and the model's are cut at "
                f"eval.max_tokens, {config.max_tokens}. Raise it, or the scores will be too low"
            )

    def __len__(self) -> int:
        return len(self._prompts)

    def answer(self, generator: Generator, on_progress: OnProgress | None = None) -> list[Reply]:
        """Return the model's greedy reply to each held-out prompt."""
        replies = generator.replies([prompt.ids for prompt in self._prompts], self._sampling, 0, on_progress)
        if cut := sum(reply.is_cut for reply in replies):
            logger.info(
                f"{cut:,} of the {len(self):,} held-out replies were cut at {self._sampling.max_tokens:,} "
                "tokens (eval.max_tokens), or where the model's context ends"
            )
        return replies

    def score(
        self, replies: list[Reply], ranks: Ranks, check_stop: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Score the replies that `answer` gave.

        Returns the mean scores, over all records and over each named set; and each record with its reply
        and its scores, as a line of a file of replies.
        """
        scores = score_replies(self._scorers, self._prompts, replies, ranks, check_stop)
        if self._rewards:
            scores = [self._rewards.with_total(each) for each in scores]

        means = {}
        for metric in scores[0]:
            means[metric] = fmean(each[metric] for each in scores)
            for set_name in self._set_names:
                means[metric_name(metric, set_name)] = fmean(
                    each[metric]
                    for each, its_set in zip(scores, self._set_of_prompt, strict=True)
                    if its_set == set_name
                )

        lines = []
        for index, set_name in enumerate(self._set_of_prompt):
            named_set = {"set": set_name} if set_name else {}
            record = self._prompts[index].record
            lines.append(with_reply(record, replies[index], scores=scores[index], **named_set))
        return means, lines

    def _refuse_repeated_metrics(self) -> None:
        """Refuse scorers and sets whose names give two metrics one name, as "a_b" and "a" of set "b" do."""
        metrics = list(self._scorers)
        if self._rewards:
            metrics.append("reward")
        names = Counter(metric_name(metric, name) for metric in metrics for name in ["", *self._set_names])
        if twice := [name for name, count in names.items() if count > 1]:
            raise ConfigError(f"eval_{twice[0]} would be two figures: rename a scorer, or a set of data.eval")


def check_references(scorers: Iterable[Scorer], prompts: Iterable[Prompt], kind: str, begun: bool) -> None:
    """Refuse records whose own reply a built-in scorer cannot compare the model's reply with.

    `kind` names the records in the message, as "training" does. A run that has `begun` is only warned of
    answers that are no number. `prompts` is not read unless a scorer compares.
    """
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
    """Return each reply's scores by the scorers' names, on every rank.

    Each reply is scored on one rank only, so the ranks agree even where a scorer would not repeat itself.
    """
    my_scores: list[tuple[int, dict[str, float]]] = []
    round_size = _SCORED_AT_ONCE * ranks.size

    def score_my_share(start: int) -> None:
        for index in range(start + ranks.rank, min(start + round_size, len(replies)), ranks.size):
            prompt = prompts[index]
            reply = str(replies[index])
            scores = {
                name: scorer(prompt.place, reply, prompt.record, prompt.answers, prompt.in_reasoning)
                for name, scorer in scorers.items()
            }
            my_scores.append((index, scores))

    for start in range(0, len(replies), round_size):
        # A user's scorer may take long: it may ask a judge, or run a program.
        call_stoppably(partial(score_my_share, start), ranks, check_stop)
    all_scores = dict(chain(*ranks.all_gather(my_scores)))
    return [all_scores[index] for index in range(len(replies))]


def metric_name(metric: str, set_name: str) -> str:
    """Return the name of a metric on one held-out set. The set "" stands for all the held-out records."""
    return f"{metric}_{set_name}" if set_name else metric
