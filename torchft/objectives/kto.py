"""KTO: learning from single completions that are labelled good or bad.

A good completion's loss is sigmoid(beta * (baseline - gain)), and a bad one's sigmoid(beta * (gain -
baseline)). The gain is its log-probability under the model in training, minus that under the reference. The
baseline estimates the KL divergence from the reference, as the mean gain of completions that follow the
wrong prompts.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchft.config import Config
from torchft.data.dataset import Dataset
from torchft.data.loader import Batch
from torchft.data.mismatched import Mismatched
from torchft.engine.engine import StepResult
from torchft.engine.inference import CheckStop, never_stop
from torchft.errors import DataError
from torchft.model.batch import MicroBatch
from torchft.objectives.base import Inputs, Step
from torchft.objectives.preference import LossWithReference, Preference

logger = logging.getLogger(__name__)

_MOST_IMBALANCE = 2  # between the weights of all the good completions and of all the bad ones


class KTOObjective(LossWithReference):
    """KTO's loss, for one value of the baseline."""

    needs_whole_step = True

    def __init__(self, config: Config, baseline: float = 0.0) -> None:
        super().__init__(config)
        self._baseline = baseline

    def chosen(self, batch: MicroBatch) -> Tensor:
        return batch.extras["label"]

    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        config = self._config.kto
        good = self.chosen(batch)
        gains = self._gains(batch, log_probs)
        signed_beta = torch.where(good, self._beta, gains.new_full((), -self._beta))
        weights = torch.where(good, config.desirable_weight, gains.new_full((), config.undesirable_weight))
        return weights * torch.sigmoid(signed_beta * (self._baseline - gains)), signed_beta * gains


class MeanGain(LossWithReference):
    """A "loss" that only measures the completions' mean gain. On mismatched ones, that is the baseline."""

    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        gains = self._gains(batch, log_probs)
        return gains, gains


class KTO(Preference):
    """Each step measures its baseline in a pass of its own, so that no layout changes it, and then trains."""

    @classmethod
    def loss(cls, config: Config) -> KTOObjective:
        return KTOObjective(config)

    @classmethod
    def check(cls, inputs: Inputs) -> dict[str, Any]:
        """Where one kind of completion far outweighs the other, raise the other's weight, if none is set."""
        weights = inputs.config.kto
        epoch = inputs.datasets.train.order(1)
        good_count = inputs.datasets.train.count_good(epoch)
        good = good_count * weights.desirable_weight
        bad = (len(epoch) - good_count) * weights.undesirable_weight
        if max(good, bad) <= _MOST_IMBALANCE * min(good, bad):
            return {}
        rarer = "desirable" if good < bad else "undesirable"
        has_both_kinds = good > 0 and bad > 0
        if not (has_both_kinds or weights.model_fields_set or inputs.is_resumed):
            raise DataError(
                f"the data has no {rarer} reply, and KTO learns from the difference between the two kinds. "
                "Check the column label. To train on one kind all the same, set kto.desirable_weight and "
                "kto.undesirable_weight"
            )
        key = f"kto.{rarer}_weight"
        if has_both_kinds and not weights.model_fields_set:
            weight = max(good, bad) / min(good, bad)
            logger.info(f"there are {good:,g} good replies and {bad:,g} bad ones, so {key} is {weight:.4g}")
            return {key: weight}
        fix = f"Raise {key}" if has_both_kinds else f"Add {rarer} replies"
        logger.warning(f"the good replies weigh {good:,g} in all, and the bad ones {bad:,g}. {fix}")
        return {}

    @cached_property
    def _mismatched(self) -> dict[str, Dataset]:
        """The training and held-out data again, with each prompt followed by another example's completion."""
        spec = self.inputs.spec
        # The limit is not data.max_seq_len, which may change on a resume, when the reference is measured.
        return {
            name: Mismatched(data, spec.args.max_positions if spec else data.longest)
            for name, data in super().prepared_data().items()
        }

    def prepared_data(self) -> dict[str, Dataset]:
        mismatched = {f"{name}_mismatched": data for name, data in self._mismatched.items()}
        return super().prepared_data() | mismatched

    def step(self, step: Step, lr_factor: float, check_stop: CheckStop) -> StepResult:
        assert step.batch
        baseline = self._baseline([self.engine.loader.read_step(self._mismatched["train"], step.ids)])
        result = self.engine.train_step(step.batch, KTOObjective(self.config, baseline), lr_factor)
        return replace(result, extra=result.extra | {"kl": baseline})

    def evaluate(self, check_stop: CheckStop) -> dict[str, float]:
        loader = self.engine.loader
        baseline = self._baseline(loader.one_pass(self._mismatched["eval"]), check_stop)
        sets = {name: loader.one_pass(data) for name, data in self.datasets.eval_sets.items()}
        return self.engine.measure(KTOObjective(self.config, baseline), sets, check_stop) | {"kl": baseline}

    def _baseline(self, mismatched: Iterable[Batch], check_stop: CheckStop = never_stop) -> float:
        """Return the mean gain of mismatched completions. A divergence cannot be negative, so nor is this."""
        return max(self.engine.measure(MeanGain(self.config), {"": mismatched}, check_stop)["loss"], 0.0)
