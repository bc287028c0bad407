"""Training on preferences: pairs, and KTO's labelled replies with their baseline."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from torchft.data.dataset import Dataset
from torchft.data.loader import Batch
from torchft.data.mismatched import Mismatched
from torchft.errors import DataError
from torchft.objectives.preference import PREFERENCE_LOSSES, KTOObjective, MeanGain
from torchft.train.evaluation import CheckStop, mean_results
from torchft.train.method import Method, Step

if TYPE_CHECKING:
    from torchft.train.build import Run

logger = logging.getLogger(__name__)

_MOST_IMBALANCE = 2  # between the weights of all the good replies and of all the bad ones


class Preference(Method):
    figures = ("loss", "reward_accuracy", "reward_margin")

    def __init__(self, run: "Run") -> None:
        super().__init__(run, PREFERENCE_LOSSES[run.config.loss_name](run.config))


class KTO(Preference):
    """The baseline is a mean over a whole step, taken in a pass of its own, so no layout changes it."""

    objective: KTOObjective

    def open_data(self) -> dict[str, Dataset]:
        datasets = super().open_data()
        self._balance_labels(datasets["train"])
        # Not data.max_seq_len, which may change on a resume, when the reference is already measured.
        args = self._run.args
        self._mismatched = {
            name: Mismatched(data, args.max_positions if args else data.longest)
            for name, data in datasets.items()
        }
        return datasets | {f"{name}_mismatched": data for name, data in self._mismatched.items()}

    def evaluate(self, check_stop: CheckStop) -> dict[str, float]:
        baseline = self._set_baseline(self._run.loader.one_pass(self._mismatched["eval"]), check_stop)
        return super().evaluate(check_stop) | baseline

    def _balance_labels(self, data: Dataset) -> None:
        """Where one kind of reply far outweighs the other, raise the other's weight, unless those are set."""
        run, weights = self._run, self._run.config.kto
        count = data.count_good(epoch := data.order(1))
        good, bad = count * weights.desirable_weight, (len(epoch) - count) * weights.undesirable_weight
        if max(good, bad) <= _MOST_IMBALANCE * min(good, bad):
            return
        rarer = "desirable" if good < bad else "undesirable"
        if not ((good and bad) or weights.model_fields_set or run.saved):
            raise DataError(
                f"the data has no {rarer} reply, and KTO learns from the difference between the two kinds. "
                "Check the column label. To train on one kind all the same, set kto.desirable_weight and "
                "kto.undesirable_weight"
            )
        if good and bad and not weights.model_fields_set:
            key, weight = f"kto.{rarer}_weight", max(good, bad) / min(good, bad)
            logger.info(f"there are {good:,g} good replies and {bad:,g} bad ones, so {key} is {weight:.4g}")
            run.config = run.config.replace({key: weight})
            self.objective.label_weights = run.config.kto
        else:
            fix = f"Raise kto.{rarer}_weight" if good and bad else f"Add {rarer} replies"
            logger.warning(f"the good replies weigh {good:,g} in all, and the bad ones {bad:,g}. {fix}")

    def _step(self, batch: Batch, ids: np.ndarray, lr_factor: float) -> Step:
        baseline = self._set_baseline([self._run.loader.read_step(self._mismatched["train"], ids)])
        step = super()._step(batch, ids, lr_factor)
        return step._replace(result=replace(step.result, extra=step.result.extra | baseline))

    def _set_baseline(
        self, batches: Iterable[Batch], check_stop: CheckStop = lambda: None
    ) -> dict[str, float]:
        run = self._run
        with run.engine.inference():
            means = mean_results(
                run.engine.model, MeanGain(run.config), {"": batches}, run.loader, run.world.ranks, check_stop
            )
        self.objective.baseline = max(means["loss"], 0.0)
        return {"kl": self.objective.baseline}
