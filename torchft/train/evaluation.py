"""Passes without gradients, which all ranks make together: evaluation, and an objective's `prepare`."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from torchft.data.dataset import Dataset, open_dataset
from torchft.data.loader import Batch, Loader
from torchft.distributed.device import claim_device
from torchft.distributed.ranks import Ranks
from torchft.errors import DataError, UserError
from torchft.generation.cache import CacheBudget
from torchft.generation.generator import Generator
from torchft.generation.limits import with_limit
from torchft.generation.prompts import prompt_reader
from torchft.generation.sampling import Sampling
from torchft.generation.scorers import Rewards
from torchft.generation.scoring import Scoring
from torchft.metrics.logger import EvalMetrics
from torchft.metrics.progress_bar import show_progress
from torchft.model.transformer import Llama
from torchft.objectives.objective import Objective, has_prepare_pass, objective_sums
from torchft.objectives.preference import PREFERENCE_LOSSES, PreferenceEvaluation
from torchft.objectives.sft import SupervisedObjective
from torchft.pretrained.generate import generator_for
from torchft.pretrained.saved_model import SavedModel
from torchft.train.engine import Sums
from torchft.train.scoring import check_best, refuse_shared_names

if TYPE_CHECKING:
    from torchft.train.build import Run

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 60

CheckStop = Callable[[], None]  # a collective, which raises on all ranks if the run is to stop


def mean_results(
    model: torch.nn.Module,
    objective: Objective,
    sets: Mapping[str, Iterable[Batch]],
    loader: Loader,
    ranks: Ranks,
    check_stop: CheckStop = lambda: None,
) -> dict[str, float]:
    """The objective's results over all the examples, and the loss of each set that has a name."""
    sums, weights = Sums(loader.device), dict.fromkeys(sets, 0.0)
    for name, batches in sets.items():
        for batch in batches:
            weights[name] += float(objective.weights(batch.supervised_tokens).sum())
            for micro_batch in batch.micro_batches:
                check_stop()
                results = objective_sums(model, micro_batch.to(loader.device), objective)
                sums.add(results | {f"_{name}": results["loss"]})
    totals = {name: sum(values) for name, values in sums.by_rank(ranks).items()}
    means = {
        name: total / sum(weights.values()) for name, total in totals.items() if not name.startswith("_")
    }
    return means | {f"loss_{name}": totals[f"_{name}"] / weight for name, weight in weights.items() if name}


def evaluate(run: "Run", check_stop: CheckStop) -> EvalMetrics:
    """The loss and the scores on the held-out data, and the replies to eval.prompts."""
    config, ranks, samples = run.config.eval, run.world.ranks, []
    results = run.method.evaluate(check_stop) if run.datasets.eval else {}
    if run.config.generates:
        with generating(run, check_stop) as generator:
            sampling = with_limit(Sampling(config.max_tokens, stop=config.stop), run.spec.text)
            samples = generator.replies([prompt.ids for prompt in run.sample_prompts], sampling)
            replies = run.scoring.answer(generator) if run.scoring else []
        if run.scoring:
            means, lines = run.scoring.score(replies, ranks, check_stop)
            refuse_shared_names(results, means)
            run.reporter.write_replies(run.progress.step, lines)
            results |= means
    if results:  # only now are the figures of a program's own objective known
        check_best(config.best, list(results))
    if cut := sum(reply.is_cut for reply in samples):
        logger.info(f"{cut} of the replies to eval.prompts were cut at {sampling.max_tokens:,} tokens")
    loss = results.pop("loss", None)
    texts = dict(zip(config.prompts, map(str, samples), strict=True))
    return EvalMetrics(run.progress.step, loss, results, texts)


@contextmanager
def generating(run: "Run", check_stop: CheckStop = lambda: None) -> Iterator[Generator]:
    """A generator on the model that is being trained."""
    # The plan gives the KV cache and a step's activations the same memory. A GPU's allocator would keep
    # both, since their blocks differ in size, until it ran out.
    torch.cuda.empty_cache()
    with run.engine.inference(gathered=run.plan.gathers_to_generate):
        yield Generator(
            cast(Llama, run.engine.model),
            run.spec.text,
            run.world.device,
            CacheBudget.of(
                run.plan.job.model, run.plan.job.policy.compute, most_tokens=run.plan.cache_tokens
            ),
            run.world.ranks,
            check_stop,
            prefill_tokens=run.plan.job.prefill_tokens(run.plan),
        )
    torch.cuda.empty_cache()


def prepare_pass(
    model: torch.nn.Module,
    objective: Objective,
    dataset: Dataset,
    loader: Loader,
    ranks: Ranks,
    check_stop: CheckStop = lambda: None,
) -> None:
    """Store what the objective's `prepare` gives for each example in `dataset.extras`."""
    prepare, total = objective.prepare, len(dataset.ids)  # type: ignore[attr-defined]
    logger.info("running %s examples through the starting model, for the objective", f"{total:,}")
    found, done, reported = [], 0, time.monotonic()
    for batch in loader.one_pass(dataset):
        for micro_batch in batch.micro_batches:
            check_stop()
            results = model(micro_batch.to(loader.device), prepare)
            if micro_batch.example_ids:
                found.append((list(micro_batch.example_ids), _rows_on_host(results, micro_batch.sequences)))
        done += len(batch.supervised_tokens)
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            logger.info("starting model: %d%% of the examples done", 100 * done // total)
            reported = time.monotonic()
    for ids, results in chain(*ranks.all_gather(found)):
        for name, rows in results.items():
            shape = (dataset.width, *rows.shape[1:])
            if name not in dataset.extras:
                dataset.extras[name] = np.zeros((dataset.id_limit, *shape), rows.dtype)
            dataset.extras[name][ids] = rows.reshape(-1, *shape)


def _rows_on_host(results: Any, sequences: int) -> dict[str, np.ndarray]:
    if not isinstance(results, dict) or not all(
        isinstance(rows, torch.Tensor) and rows.shape[:1] == (sequences,) for rows in results.values()
    ):
        raise UserError("an objective's prepare must return a dict of tensors with a row for each sequence")
    # NumPy has no bf16.
    return {
        name: (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy() for name, x in results.items()
    }


def evaluate_model(
    saved: SavedModel, paths: list[str], ranks: Ranks
) -> tuple[dict[str, float], int, list[dict[str, Any]]]:
    """A model's figures on some files, how many examples they hold, and the replies that were scored.

    "loss" is the mean cross-entropy: of preferences, that of the preferred replies. Prompts alone have none.
    """
    config = saved.spec.config.with_eval_defaults()
    saved = replace(saved, spec=replace(saved.spec, config=config))
    read = partial(
        open_dataset, paths, config.data, saved.spec.tokenizer, context=saved.spec.args.max_positions
    )
    dataset = read(form=config.needs.form)
    logger.info("data: %s", dataset.summary())
    saved.spec.check_length(dataset.longest)
    budget = config.train.micro_batch_tokens or config.data.assumed_seq_len
    share, long_after = config.train.share_prefixes, saved.spec.args.long_rope_after
    loader = Loader(ranks.rank, ranks.size, budget, share, config.run.seed, claim_device(), long_after)
    rewards = Rewards(config.needs.rewards) if config.needs.rewards and config.needs.rewards.scorers else None
    scoring = None
    if config.eval.metrics or rewards:
        scoring = Scoring(saved.spec.text, config.eval, {"": dataset}, rewards)
    answered = _with_replies(saved, dataset, read) if config.needs.sampling else dataset
    if scoring is None and answered is None:
        raise UserError("prompts alone have no loss: name a scorer, as in --eval.metrics FILE.py:FUNCTION")
    sets = {"": loader.one_pass(answered)} if answered else {}
    with torch.no_grad():
        objective = _saved_objective(saved, dataset, loader, ranks)
        model = saved.open()
        model.execution.recompute = "full"  # without a backward, this only takes long sequences in tiles
        results = mean_results(model, objective, sets, loader, ranks) if sets else {}
    loss, tokens = results.pop("loss", None), results.pop("chosen_tokens", 1)
    if loss is not None and tokens:  # labelled replies may all be bad
        results["loss"] = loss / tokens
    if scoring is None:
        return results, len(dataset.ids), []
    with show_progress("generating", len(scoring)) as report:
        replies = scoring.answer(generator_for(model, ranks), report)
    means, lines = scoring.score(replies, ranks)
    refuse_shared_names(results, means)
    return results | means, len(dataset.ids), lines


def _with_replies(saved: SavedModel, prompts: Dataset, read: Callable[[], Dataset]) -> Dataset | None:
    """The same records as supervised training reads them, if each has one reply."""
    data, reader = saved.spec.config.data, prompt_reader(saved.spec.text)
    if (data.completion or not data.prompt) and all(reader.read(*row).reference for row in prompts.rows()):
        with suppress(DataError):  # pairs have two
            return read()
    return None


def _saved_objective(saved: SavedModel, dataset: Dataset, loader: Loader, ranks: Ranks) -> Objective:
    config, metadata = saved.spec.config, saved.metadata
    is_own = metadata is not None and "train.objective" in metadata.replaced_keys
    if is_own:
        logger.info(
            "this run had a program's own objective, whose figures only that program can measure. The loss "
            "here is the language model's cross-entropy"
        )
    if config.loss_name not in PREFERENCE_LOSSES:
        return SupervisedObjective()
    loss = PREFERENCE_LOSSES[config.loss_name](config)
    if is_own:
        return PreferenceEvaluation(loss, rewards=False)
    try:
        if has_prepare_pass(loss):
            prepare_pass(saved.starting_model(), loss, dataset, loader, ranks)
    except UserError as error:
        logger.warning("the rewards are left out, since they need the run's starting weights: %s", error)
        return PreferenceEvaluation(loss, rewards=False)
    return PreferenceEvaluation(loss, rewards=True)
