"""Checks of the settings that name an evaluation's metrics."""

import re
from collections.abc import Iterable, Sequence

from torchft.config import Config
from torchft.config.section import scorer_name
from torchft.data.dataset import Datasets
from torchft.errors import ConfigError
from torchft.generation.scoring import metric_name

_IS_LOWER_BETTER = re.compile(r"(?!loss(_|$))(.*_)?(loss|error|mse|rmse|mae|nll|kl|perplexity)(_.*)?")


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
