"""From train.objective to its method. config/objectives.py has each one's records and defaults."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchft.config import Config
from torchft.errors import ConfigError
from torchft.generation.scorers import RewardFunctions
from torchft.objectives.objective import Objective
from torchft.objectives.sft import SupervisedObjective
from torchft.train.distillation import Distillation
from torchft.train.grpo import GRPO
from torchft.train.method import Method
from torchft.train.preference import KTO, Preference

if TYPE_CHECKING:
    from torchft.train.build import Run

logger = logging.getLogger(__name__)

METHODS: dict[str, Callable[["Run"], Method]] = {
    "sft": lambda run: Method(run, SupervisedObjective()),
    "dpo": Preference,
    "kto": KTO,
    "distill": Distillation,
    "grpo": GRPO,
}


def make_method(run: "Run", objective: Objective | None, rewards: RewardFunctions | None) -> Method:
    """`objective` and `rewards` are a program's own."""
    name = run.config.train.objective
    if rewards is not None and not run.config.needs.sampling:
        raise ConfigError(f'Trainer(rewards=...) needs train.objective = "grpo", and that is "{name}"')
    if objective is None:
        return METHODS[name](run) if rewards is None else GRPO(run, rewards)
    if run.config.needs.sampling or run.config.distill.teacher:
        raise ConfigError(
            f'Trainer(objective=...) cannot replace "{name}", which is more than a loss. Set train.objective '
            'to "sft", "dpo" or "kto", by the form of your records'
        )
    method = Method(run, objective)
    method.figures = ()  # they are whatever it returns, which its first evaluation shows
    return method


def with_objective_defaults(config: Config) -> Config:
    kind, defaults = config.needs, {"train.dpo_beta": config.preference_beta}
    if config.optimizer.lr is None:
        defaults["optimizer.lr"] = kind.adapter_lr if config.adapter else kind.lr
    if config.adapter and config.adapter.dropout and not kind.dropout:
        logger.warning(
            f"adapter.dropout is turned off for {config.train.objective.upper()}, whose "
            f"{'replies are sampled' if config.needs.sampling else 'reference is measured'} without it"
        )
    return config.replace(defaults).with_eval_defaults()
