"""A step of GRPO: sample replies from the model that is being trained, score them, and learn from them."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from torchft.checkpoint.store import find_checkpoint
from torchft.data.dataset import Dataset
from torchft.data.examples import Example, TokenSequence
from torchft.data.loader import Batch, step_ids
from torchft.data.prompts import Prompt
from torchft.distributed.device import peak_memory
from torchft.errors import CheckpointError, ConfigError
from torchft.formats.weights import Weights
from torchft.generation.prompts import prompt_reader
from torchft.generation.sampling import Sampling
from torchft.generation.scheduler import Request
from torchft.generation.scorers import RewardFunctions, Rewards
from torchft.generation.scoring import check_references, score_replies
from torchft.metrics.replies import Reply
from torchft.model.build import FrozenModel, keeps_starting_adapter
from torchft.model.transformer import Llama
from torchft.objectives.grpo import GRPOObjective, group_advantages
from torchft.pretrained.loading import open_base, open_part
from torchft.pretrained.transforms import ResizedWeights
from torchft.seeds import derive_seed
from torchft.train.engine import StepResult
from torchft.train.evaluation import CheckStop, generating
from torchft.train.frozen import load_frozen
from torchft.train.method import Method, Step
from torchft.train.starting_adapter import StartingAdapter

if TYPE_CHECKING:
    from torchft.train.build import Run

logger = logging.getLogger(__name__)

_QUIET_STEPS = 10  # in a row without an advantage, before a warning
_SAVED_REFERENCE = "the KL reference"  # in `depends_on`, where checkpoints hold the starting adapter


class GRPO(Method):
    """A step follows from the weights, the reference, the seed and the position in the data."""

    objective: GRPOObjective
    rewards: Rewards

    def __init__(self, run: "Run", functions: RewardFunctions | None = None) -> None:
        super().__init__(run, GRPOObjective(run.config.grpo))
        if run.args is None:
            raise ConfigError('"grpo" is for torchft\'s own models: it cannot sample from Trainer(model=...)')
        self._config, self._quiet_steps = run.config.grpo, 0
        self._reference: Llama | StartingAdapter | None = None  # without one, the adapter is turned off
        with run.world.ranks.slow_phase():
            assert run.config.needs.rewards
            self.rewards = Rewards(run.config.needs.rewards, functions)
        run.world.check_same({"grpo.rewards": list(self.rewards.scorers)})
        self.figures = ("reward", *self.rewards.scorers)
        self._saves_reference = self._is_reference_saved()

    def open_data(self) -> dict[str, Dataset]:
        run = self._run
        data, self._reader = run.datasets.train, prompt_reader(run.spec.text)
        if data.longest >= run.spec.args.max_positions:
            raise ConfigError(
                f"a prompt has {data.longest} tokens, which leaves no room for a reply in the "
                f"{run.spec.args.max_positions} that the model attends to. Lower data.max_seq_len, to drop it"
            )
        self._rows = dict(zip(data.ids.tolist(), data.rows(), strict=True))
        prompts = (self._reader.read(*row) for row in self._rows.values())
        check_references(self.rewards.scorers.values(), prompts, "training", run.saved is not None)
        return {}

    def load(self) -> dict[str, str]:
        run, facts = self._run, {"the rewards": ", ".join(self.rewards.scorers)}
        if frozen := FrozenModel.reference(run.config, run.spec.args):
            self._reference, facts["the weights of the KL reference"] = load_frozen(
                run, frozen, self._starting_weights
            )
        elif self._saves_reference or keeps_starting_adapter(run.config):
            self._reference = StartingAdapter(run.engine.model_parameters)  # no checkpoint is loaded yet
            if self._saves_reference:
                self.states["reference"], facts[_SAVED_REFERENCE] = self._reference, "the starting adapter"
        return facts

    def steps(self, numbers: range, check_stop: CheckStop) -> Iterator[Callable[[float], Step]]:
        run = self._run
        ids = step_ids(run.datasets.train, run.progress.position, run.config.train.global_batch_size)
        return (partial(self._sample_and_train, number, next(ids), check_stop) for number in numbers)

    def evaluate(self, check_stop: CheckStop) -> dict[str, float]:
        return {}  # prompts have no loss

    def _is_reference_saved(self) -> bool:
        """Whether the reference is an adapter that was trained before, which a resume could not make anew."""
        config, saved = self._run.config, self._run.saved
        first = saved.config if saved else config
        if not (self._config.beta and config.adapter):
            return False
        if saved and _SAVED_REFERENCE in saved.depends_on:
            return True
        continues = bool(first.get("adapter.init_from") or first.checkpoint.init_from)
        if not (saved and continues):
            return continues
        if not saved.config.grpo.beta:
            raise ConfigError(
                f"the run in {config.run.dir} has had no grpo.beta, so it has not kept the adapter that it "
                "started from. For a penalty, start a new run from its weights, with checkpoint.init_from"
            )
        logger.warning(
            "this run began with torchft 0.1, whose grpo.beta pulls toward the base and not toward the "
            "adapter that the run started from. It goes on so. A new run stays near its start"
        )
        return False

    def _sample_and_train(self, step: int, ids: np.ndarray, check_stop: CheckStop, lr_factor: float) -> Step:
        run, config, began = self._run, self._config, time.perf_counter()
        prompts, replies, texts = self._sample(step, ids, check_stop)
        sampled = time.perf_counter()
        scores = score_replies(self.rewards.scorers, prompts, texts, run.world.ranks, check_stop)
        scores = [self.rewards.with_total(each) for each in scores]
        seconds = {"sampling_seconds": sampled - began, "scoring_seconds": time.perf_counter() - sampled}

        rewards = np.array([each["reward"] for each in scores]).reshape(-1, config.generations)
        advantages = group_advantages(rewards, config.scale_rewards)
        lengths = np.array([len(reply.reply) for reply in replies])
        supervised = lengths * [reply.stopped or not config.mask_truncated for reply in replies]
        # With no advantage and no penalty, a reply would add nothing to the gradient.
        trained = np.flatnonzero((supervised > 0) & ((advantages.ravel() != 0) | (config.beta > 0)))
        examples = [
            Example(index, (sequence,), {"advantage": np.array([advantages.flat[index]], np.float32)})
            for index in trained.tolist()
            for sequence in _sequences(replies[index], run.spec.args.long_rope_after)
        ]
        if all(np.isfinite(reply.log_probs).all() for reply in replies):
            result = self._train(examples, supervised, step, lr_factor)
        else:  # a model that has diverged gives equal replies, which would pass for a step without signal
            result = replace(self._without_update(lr_factor), loss=np.nan)
        has_signal = bool(advantages.ravel()[trained].any())
        self._warn_if_quiet(not has_signal)

        kept = zip(prompts, replies, texts, scores, advantages[: config.log_groups].flat, strict=False)
        run.reporter.write_rollouts([{"step": step} | self._rollout(*each) for each in kept])
        figures = {name: fmean(each[name] for each in scores) for name in scores[0]} | {
            "reply_tokens": float(lengths.mean()),
            "truncated_share": fmean(not reply.stopped for reply in replies),
            "no_signal_share": 1 - float(advantages.any(1).mean()),
            "entropy": sum(reply.entropy for reply in replies) / int(lengths.sum()),
        }
        result = replace(result, extra=figures | result.extra | seconds)
        tokens = sum(len(prompt.ids) for prompt in prompts) + int(lengths.sum())
        return Step(result, len(ids), tokens, int(supervised.sum()), has_signal)

    def _sample(
        self, step: int, ids: np.ndarray, check_stop: CheckStop
    ) -> tuple[list[Prompt], list[Request], list[Reply]]:
        """Each reply's prompt, tokens and text, group after group. The KV cache is gone when this returns."""
        run, config = self._run, self._config
        read = (self._reader.read(*self._rows[id_]) for id_ in ids.tolist())
        prompts = [prompt for prompt in read for _ in range(config.generations)]
        # By its place in the step, and not its record, which a mix of data may draw twice.
        seeds = [derive_seed(run.config.run.seed, "reply", step, index) for index in range(len(prompts))]
        sampling = Sampling(config.max_tokens, config.temperature, stop=config.stop, measured=True)
        with generating(run, check_stop) as generator:
            replies = generator.complete([prompt.ids for prompt in prompts], sampling, seeds)
        return prompts, replies, [generator.text(reply, sampling) for reply in replies]

    def _train(
        self, examples: list[Example], supervised: np.ndarray, step: int, lr_factor: float
    ) -> StepResult:
        """`supervised` is of all the replies, so the tokens of those left out still divide the loss."""
        run = self._run
        if not examples:
            return self._without_update(lr_factor)
        batch = run.loader.make_step(examples, step)
        share = int(batch.supervised_tokens.sum()) / int(supervised.sum())
        batch = replace(batch, supervised_tokens=supervised)
        if self._config.beta:
            self._add_reference(batch)
        if self._config.iterations > 1:  # not the sampler's, whose rounding would be clipped as a change
            self._add_log_probs(batch, "old", run.engine.model)
        results: list[StepResult] = []
        while len(results) < self._config.iterations and not (results and results[-1].skipped):
            self.objective.on_policy = not results
            results.append(run.engine.step(batch, lr_factor))
        names = dict.fromkeys(name for result in results for name in result.extra)
        return replace(
            results[-1],
            loss=sum(result.loss for result in results) / len(results),
            grad_norm=sum(result.grad_norm for result in results) / len(results),
            flops=sum(result.flops for result in results),
            # Means over the tokens that were computed.
            extra={name: fmean(x.extra[name] for x in results if name in x.extra) / share for name in names},
        )

    def _without_update(self, lr_factor: float) -> StepResult:
        """The optimizer is not stepped, so its momentum does not move the weights either."""
        run = self._run
        return StepResult(
            loss=0.0,
            extra={},
            grad_norm=0.0,
            lr=(run.config.optimizer.lr or 0.0) * lr_factor,
            loss_scale=run.engine.loss_scale.value if run.engine.loss_scale else None,
            computed_tokens=0,
            flops=0.0,
            peak_memory_bytes=max(run.world.ranks.all_gather(peak_memory(run.world.device))),
            expert_load={},
        )

    def _add_reference(self, batch: Batch) -> None:
        model, reference = self._run.engine.model, self._reference
        if isinstance(reference, nn.Module):
            self._add_log_probs(batch, "reference", reference)
        elif reference:
            self._run.engine.updates_begun += 1  # an interrupt could leave the weights half swapped
            with reference.in_place():
                self._add_log_probs(batch, "reference", model)
        else:
            self._add_log_probs(batch, "reference", partial(model, adapter=False))

    def _add_log_probs(self, batch: Batch, name: str, model: Callable[..., Any]) -> None:
        """Once, for all the step's updates."""
        with self._run.engine.inference():
            for micro_batch in batch.micro_batches:
                on_device = micro_batch.to(self._run.world.device)
                micro_batch.target_extras[name] = model(on_device, self.objective.log_probs)

    def _starting_weights(self) -> Weights:
        """No checkpoint of this run holds them, so a resume reads them again."""
        run = self._run
        if (path := run.started_from) is None:
            return ResizedWeights(open_base(run.spec), run.spec.args.vocab_size)
        if not Path(path).exists():  # it may have moved. The fingerprint will tell
            path = run.config.checkpoint.init_from or path
        try:
            checkpoint = find_checkpoint(path)
        except CheckpointError as error:
            raise CheckpointError(f"grpo.beta needs the weights that the run started from: {error}") from None
        return open_part(checkpoint, "model")

    def _rollout(
        self, prompt: Prompt, reply: Request, text: str, scores: dict[str, float], advantage: float
    ) -> dict[str, Any]:
        found = {"record": prompt.place, "prompt": self._run.tokenizer.decode(prompt.ids), "reply": text}
        return found | scores | {"advantage": float(advantage), "truncated": not reply.stopped}

    def _warn_if_quiet(self, is_quiet: bool) -> None:
        self._quiet_steps = self._quiet_steps + 1 if is_quiet else 0
        if self._quiet_steps == _QUIET_STEPS:
            logger.warning(
                f"{_QUIET_STEPS} steps in a row have had nothing to learn from: each group's rewards were "
                "equal, or its replies were masked. Unless the task is solved, read rollouts.jsonl, and give "
                "partial credit or raise grpo.max_tokens"
            )


def _sequences(reply: Request, long_after: int | None) -> list[TokenSequence]:
    """A reply as it is trained on: one sequence, or two where it outgrows LongRoPE's short factors.

    All positions of a sequence longer than `long_after` have the long factors. So the tokens that were
    sampled under the short ones are a sequence of their own. The one token that makes a sequence long was
    sampled under the short factors and could be trained only under the long ones, so it is left out.
    """
    tokens, start = np.array(reply.prompt + reply.reply), len(reply.prompt)
    sampled = np.array([0.0] * start + reply.log_probs, np.float32)
    spans = [(start, len(tokens))]
    if long_after is not None and start <= long_after < len(tokens):
        spans = [(start, long_after), (long_after + 1, len(tokens))]
    return [
        TokenSequence(tokens[:stop], np.arange(stop) >= first, {"sampled": sampled[:stop]})
        for first, stop in spans
        if first < stop
    ]
