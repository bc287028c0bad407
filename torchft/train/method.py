"""All that an objective does around its loss: what it loads, how it takes a step, and how it is evaluated."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch.distributed.checkpoint.stateful import Stateful

from torchft.data.dataset import Dataset
from torchft.data.loader import Batch, step_ids
from torchft.generation.scorers import Rewards
from torchft.model.build import FrozenModel
from torchft.objectives.objective import Objective, has_prepare_pass
from torchft.train.engine import StepResult
from torchft.train.evaluation import CheckStop, mean_results

if TYPE_CHECKING:
    from torchft.train.build import Run


class Step(NamedTuple):
    result: StepResult
    examples: int  # by which the position in the data moves on
    tokens: int
    supervised_tokens: int
    has_signal: bool = True  # whether it had anything to learn from


class Method:
    """This one trains `objective` on the data's own examples. All ranks call its methods together.

    It is made when `run` has its config and tokenizer, and no data or weights yet.
    """

    figures: tuple[str, ...] = ("loss",)  # of an evaluation, that eval.best may name
    rewards: Rewards | None = None  # which evaluations report
    teacher: FrozenModel | None = None  # for the planner

    def __init__(self, run: "Run", objective: Objective) -> None:
        self._run, self.objective, self.prepares = run, objective, has_prepare_pass(objective)
        self.states: dict[str, Stateful] = {}  # its own parts of a checkpoint, which `load` may add

    def open_data(self) -> dict[str, Dataset]:
        """Refuse data that will not do, and name the datasets that the `prepare` pass covers."""
        datasets = {"train": self._run.datasets.train, "eval": self._run.datasets.eval}
        return {name: data for name, data in datasets.items() if data and self.prepares}

    def load(self) -> dict[str, str]:
        """Load other models. Returns what the run depends on beyond its config, for a resume to compare."""
        return {}

    def steps(self, numbers: range, check_stop: CheckStop) -> Iterator[Callable[[float], Step]]:
        """For each step, the function that takes it, given the schedule's factor of the learning rate.

        A step may call `check_stop` until it has changed something.
        """
        run = self._run
        source = run.datasets.train, run.progress.position, run.config.train.global_batch_size
        for batch, ids in zip(run.loader.steps(*source, numbers), step_ids(*source), strict=False):
            yield partial(self._step, batch, ids)

    def evaluate(self, check_stop: CheckStop) -> dict[str, float]:
        """The objective's figures on the held-out data."""
        run, engine = self._run, self._run.engine
        with engine.inference():
            sets = {name: run.loader.one_pass(data) for name, data in run.datasets.eval_sets.items()}
            return mean_results(engine.model, self.objective, sets, run.loader, run.world.ranks, check_stop)

    def _step(self, batch: Batch, ids: np.ndarray, lr_factor: float) -> Step:
        result = self._run.engine.step(batch, lr_factor)
        return Step(result, len(ids), batch.tokens, int(batch.supervised_tokens.sum()))
