"""The one evaluation, of a run in training or of a saved model: a loss's metrics, scores, sample replies."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchft.config import Config
from torchft.config.section import scorer_name
from torchft.data.dataset import Datasets
from torchft.engine.inference import CheckStop, InferenceEngine, never_stop
from torchft.errors import ConfigError
from torchft.generation.generator import OnProgress
from torchft.generation.sampling import Sampling
from torchft.generation.scoring import Scoring, metric_name
from torchft.metrics.replies import Reply

logger = logging.getLogger(__name__)

# The name of a metric for which lower is probably better, although it does not start with "loss".
_IS_LOWER_BETTER = re.compile(r"(?!loss(_|$))(.*_)?(loss|error|mse|rmse|mae|nll|kl|perplexity)(_.*)?")


@dataclass(frozen=True)
class SamplePrompts:
    """The prompts of eval.prompts, whose replies are only shown: their tokens, and how they are answered."""

    ids: list[list[int]]
    sampling: Sampling


@dataclass(frozen=True)
class Evaluation:
    """An `Evaluation` holds an evaluation's metrics and generated text. It is the same on every rank."""

    metrics: dict[str, float]
    scored_replies: list[dict[str, Any]] = field(default_factory=list)  # each record, its reply and scores
    samples: list[Reply] = field(default_factory=list)


def evaluate(
    engine: InferenceEngine,
    loss_metrics: dict[str, float],
    scoring: Scoring | None,
    prompts: SamplePrompts | None = None,
    check_stop: CheckStop = never_stop,
    on_progress: OnProgress | None = None,
) -> Evaluation:
    """Complete an evaluation whose loss has been measured: generate the replies, and add their scores."""
    if scoring is None and prompts is None:
        return Evaluation(loss_metrics)
    with engine.generating(check_stop) as generator:
        samples = generator.replies(prompts.ids, prompts.sampling) if prompts else []
        replies = scoring.answer(generator, engine.ranks, check_stop, on_progress) if scoring else []
    if prompts and (cut := sum(reply.is_cut for reply in samples)):
        logger.info(
            f"{cut} of the replies to eval.prompts were cut at {prompts.sampling.max_tokens:,} tokens"
        )
    if scoring is None:
        return Evaluation(loss_metrics, samples=samples)
    scores, scored_replies = scoring.score(replies, engine.ranks, check_stop)
    _refuse_shared_names(loss_metrics, scores)
    return Evaluation(loss_metrics | scores, scored_replies, samples)


def check_eval_settings(
    config: Config, datasets: Datasets, loss_metrics: Sequence[str] | None, reward_metrics: Sequence[str]
) -> None:
    """Refuse, before training, keys of [eval] that the run's evaluations could not serve.

    `loss_metrics` is None for a program's own objective, whose metrics only its first evaluation shows.
    """
    settings = config.eval
    asked = {
        "metrics": settings.metrics,
        "best": settings.best != config.needs.best,
        "patience": settings.patience,
    }
    for key, value in asked.items():
        if value and datasets.eval is None:
            raise ConfigError(f"eval.{key} needs held-out data: set data.eval or data.eval_fraction")

    def for_each_set(metrics: Iterable[str]) -> list[str]:
        return [metric_name(metric, name) for metric in metrics for name in ["", *datasets.eval_names]]

    scores = for_each_set(map(scorer_name, settings.metrics))
    if loss_metrics is not None:
        _refuse_shared_names([*loss_metrics, *reward_metrics], scores)
        # Of a loss's metrics, each named set has only the loss.
        losses = for_each_set(metric for metric in loss_metrics if metric == "loss")
        others = [metric for metric in loss_metrics if metric != "loss"]
        check_best(settings.best, [*losses, *for_each_set(reward_metrics), *scores, *others])
    elif settings.best not in scores and _IS_LOWER_BETTER.fullmatch(settings.best):
        raise ConfigError(
            f"eval.best is {settings.best}, where lower seems better. Only a figure whose name starts with "
            f"loss is taken so: call it loss_{settings.best} in the objective and in eval.best"
        )


def check_best(best: str, measured: Sequence[str]) -> None:
    """Refuse an eval.best that is none of the metrics that the run measures."""
    if best not in measured:
        raise ConfigError(
            f"eval.best is {best}, which this run does not measure. Choose one of "
            f"{', '.join(measured)}, or add its scorer to eval.metrics"
        )


def _refuse_shared_names(own_metrics: Iterable[str], scores: Iterable[str]) -> None:
    """Refuse a scorer whose score would take the place of one of the objective's own metrics."""
    if shared := set(own_metrics) & set(scores):
        raise ConfigError(
            f"eval_{min(shared)} would be two figures, the objective's and a scorer's: rename the scorer"
        )
