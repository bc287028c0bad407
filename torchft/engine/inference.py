"""Passes without gradients, which all ranks make together: on a model in training, or on a saved one."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from torchft.data.dataset import Dataset
from torchft.data.loader import Batch, Loader
from torchft.distributed.ranks import Ranks
from torchft.distributed.sums import Sums
from torchft.engine.objective import Objective, objective_sums
from torchft.errors import UserError
from torchft.generation.generator import Generator
from torchft.model.batch import MicroBatch
from torchft.model.head import Head

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 60

CheckStop = Callable[[], None]  # a collective, which raises on all ranks if the run is to stop
HeadFunction = Callable[[MicroBatch, Head], Any]  # runs inside the model's forward, as an objective does


def never_stop() -> None:
    """The `CheckStop` of a pass that is not to be cut short."""


class InferenceEngine:
    """A live model on the ranks, with the passes that need no gradients. `Engine` adds training.

    `make_generator` is None for a model that torchft cannot generate with.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        ranks: Ranks,
        make_generator: Callable[[CheckStop], Generator] | None = None,
    ) -> None:
        self.model = model
        self.loader = loader
        self.ranks = ranks
        self._make_generator = make_generator

    @contextmanager
    def inference(self, *, generating: bool = False) -> Iterator[None]:
        """Surround forward passes that have neither dropout nor gradients."""
        with torch.no_grad():  # FSDP could not train again after inference_mode
            yield

    @contextmanager
    def generating(self, check_stop: CheckStop = never_stop) -> Iterator[Generator]:
        """Yield a generator on the model's present weights. Its cache is gone when the block ends."""
        assert self._make_generator
        # The plan gives the cache and a step's activations the same memory. A GPU's allocator would keep
        # both, since their blocks differ in size, until it ran out.
        torch.cuda.empty_cache()
        with self.inference(generating=True):
            yield self._make_generator(check_stop)
        torch.cuda.empty_cache()

    def measure(
        self, objective: Objective, sets: Mapping[str, Iterable[Batch]], check_stop: CheckStop = never_stop
    ) -> dict[str, float]:
        """Return the mean of each of the objective's sums over all the sets' examples.

        A set whose name is not "" also gets its own mean loss, as `loss_NAME`.
        """
        sums = Sums(self.loader.device)
        set_weights = dict.fromkeys(sets, 0.0)
        with self.inference():
            for name, batches in sets.items():
                for batch in batches:
                    set_weights[name] += float(objective.weights(batch.supervised_tokens).sum())
                    for micro_batch in batch.micro_batches:
                        check_stop()
                        results = objective_sums(self.model, micro_batch.to(self.loader.device), objective)
                        sums.add(results | {f"_{name}": results["loss"]})
        totals = {name: sum(by_rank) for name, by_rank in sums.by_rank(self.ranks).items()}
        set_losses = {name: totals.pop(f"_{name}") / weight for name, weight in set_weights.items()}
        means = {name: total / sum(set_weights.values()) for name, total in totals.items()}
        return means | {f"loss_{name}": loss for name, loss in set_losses.items() if name}

    def prepare(self, objective: Objective, dataset: Dataset, check_stop: CheckStop = never_stop) -> None:
        """Run the objective's `prepare` over every example, and keep its results in `dataset.extras`."""
        prepare: HeadFunction = objective.prepare  # type: ignore[attr-defined]
        total = len(dataset.ids)
        logger.info("running %s examples through the starting model, for the objective", f"{total:,}")
        found = []  # for each of this rank's micro-batches, its sequences' ids and their rows by name
        done = 0
        reported_at = time.monotonic()
        with self.inference():
            for batch in self.loader.one_pass(dataset):
                for micro_batch in batch.micro_batches:
                    check_stop()
                    results = self.model(micro_batch.to(self.loader.device), prepare)
                    if micro_batch.example_ids:
                        rows_by_name = _rows_on_host(results, micro_batch.sequences)
                        found.append((micro_batch.sequence_ids, rows_by_name))
                done += len(batch.supervised_tokens)
                if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
                    logger.info("starting model: %d%% of the examples done", 100 * done // total)
                    reported_at = time.monotonic()

        for sequence_ids, rows_by_name in chain(*self.ranks.all_gather(found)):
            ids, places = np.array(sequence_ids).T
            for name, rows in rows_by_name.items():
                example_shape = (dataset.width, *rows.shape[1:])  # an example has up to `width` sequences
                if name not in dataset.extras:
                    dataset.extras[name] = np.zeros((dataset.id_limit, *example_shape), rows.dtype)
                dataset.extras[name][ids, places] = rows


def _rows_on_host(results: Any, sequences: int) -> dict[str, np.ndarray]:
    """Check that `prepare` gave tensors of shape [sequences, ...], and copy them to NumPy arrays."""
    if not isinstance(results, dict) or not all(
        isinstance(rows, torch.Tensor) and rows.shape[:1] == (sequences,) for rows in results.values()
    ):
        raise UserError("an objective's prepare must return a dict of tensors with a row for each sequence")
    # NumPy has no bf16.
    return {
        name: (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy() for name, x in results.items()
    }
