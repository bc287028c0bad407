"""Chooses the layout settings that a config leaves unset, and suggests fixes when a job does not fit."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, Self, get_args

from torchft.distributed.mesh import divisors
from torchft.errors import ConfigError
from torchft.generation.limits import default_max_tokens
from torchft.memory.activations import Activations
from torchft.memory.estimate import Usage, generation_usage, peak_candidates, peak_usage
from torchft.memory.job import Job, Layout
from torchft.model.kv_cache import bytes_per_token
from torchft.model.recompute import Recompute
from torchft.precision import resolve_policy

_MOST_RANKS = 1024
_LENGTH_STEP, _MOST_LENGTH = 1024, 2**24  # of the search for the longest sequence
_TARGET_AFTER_OOM = 0.8  # after an OOM, aim for this fraction of the estimated peak

# Fractions of the device's memory. The rest is for the CUDA context, and for the estimate's own error.
FITS = 0.9
ROOMY = 0.85  # faster settings are chosen only while usage stays below this

_SMALLEST_TOKENS = 256
_EFFICIENT_TOKENS = 2048  # recomputing is better than going below this
_LARGEST_GPU_TOKENS = 16384
_TYPED_TOKENS = 4096  # assumed at most for one of eval.prompts
_CPU_TOKENS = (1024, 2048, 4096)

Overrides = dict[str, Any]

# GPU servers have up to about this much host memory for each byte on their GPUs.
_HOST_PER_DEVICE_BYTE = 3


@dataclass(frozen=True)
class Plan(Layout):
    """A layout and its estimated memory use."""

    job: Job

    @classmethod
    def of(cls, job: Job) -> Self:
        """The fastest layout that fits. Settings given in the config are kept."""
        if job.asks_for_host_embedding and (reason := job.embedding_must_stay):
            raise ConfigError(f"parallel.offload_embedding cannot move this run's embedding: {reason}")
        return cls(**asdict(_fastest_layout(job)), job=job)

    @cached_property
    def usage(self) -> Usage:
        return max(self._candidates, key=lambda usage: usage.total)

    @cached_property
    def gathers_to_generate(self) -> bool:
        """Whether the weights are gathered once, and not for every token. That is worth a smaller batch."""
        tokens = self.job.config.eval.cache_tokens or 2 * self._row_tokens
        fits = generation_usage(self.job, self, True, tokens).total <= ROOMY * self.job.device_bytes
        return fits or not self.reshard_after_forward

    @cached_property
    def cache_tokens(self) -> int:
        """The most tokens that generation's cache may hold."""
        job = self.job
        spare = ROOMY * job.device_bytes - generation_usage(job, self, self.gathers_to_generate, 0).total
        tokens = int(min(spare, job.device_bytes / 2) / bytes_per_token(job.args, job.policy.compute))
        return job.config.eval.cache_tokens or max(tokens, 0)

    @property
    def _row_tokens(self) -> int:
        job = self.job
        prompt = (
            job.longest
            if job.config.eval.metrics or job.config.needs.sampling
            else min(job.longest, _TYPED_TOKENS)
        )
        # A record's length includes its reply. A run that samples evaluates at that length too.
        reply = job.config.eval.max_tokens or job.sampled_tokens or default_max_tokens(prompt)
        return min(prompt + max(reply, job.sampled_tokens), job.args.max_positions)

    @property
    def _candidates(self) -> list[Usage]:
        job, candidates = self.job, peak_candidates(self.job, self)
        if job.config.generates:
            # The cache has a row for prompts, beside one for each sequence.
            rows = min(max(self.cache_tokens // self._row_tokens, 2), job.generated_rows + 1)
            candidates.append(generation_usage(job, self, self.gathers_to_generate, rows * self._row_tokens))
        return candidates

    @property
    def most_usage(self) -> Usage:
        """Each part's own maximum. They do not all occur at the same time."""
        return Usage(*map(max, *map(astuple, self._candidates)))

    @property
    def peak_bytes(self) -> int:
        return self.usage.total

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= FITS * self.job.device_bytes

    @property
    def host_bytes(self) -> int:
        """What one rank has offloaded."""
        return _host_bytes(self.job, self)

    @cached_property
    def longest_sequence(self) -> int:
        """The longest that fits, in whole 1,024s, with the open settings chosen for it."""
        lengths = range(_LENGTH_STEP, _MOST_LENGTH + 1, _LENGTH_STEP)
        return _LENGTH_STEP * bisect(
            lengths, False, key=lambda n: not Plan.of(replace(self.job, longest=n)).fits
        )

    @cached_property
    def overrides(self) -> Overrides | None:
        """Overrides that make the job fit: add them in order until it does, then drop unneeded ones."""
        remedies = list(self._remedies())
        counts = range(1, len(remedies) + 1)
        chosen = next((remedies[:count] for count in counts if self._is_enough(remedies[:count])), None)
        if chosen is None:
            return None
        for remedy in 2 * chosen[-2::-1]:  # twice: dropping one lets the planner choose that setting
            if self._is_enough(others := [other for other in chosen if other is not remedy]):
                chosen = others
        return reduce(or_, chosen)

    @property
    def advice(self) -> str:
        """How to make the job fit, or how to use less memory if it should fit but ran out anyway."""
        flags = " ".join(f"--{key} {str(value).lower()}" for key, value in (self.overrides or {}).items())
        ways = [f"add {flags}"] if flags else []
        job = self.job
        while job.device_type == "cuda" and (job := replace(job, ranks=2 * job.ranks)).ranks <= _MOST_RANKS:
            if Plan.of(job).peak_bytes <= self._limit:
                ways.append(f"use {job.ranks} GPUs")
                break
        goal = "To need less memory" if self.fits else "To fit"
        return f"{goal}, {', or '.join(ways) or 'use a smaller model or a device with more memory'}"

    @property
    def _limit(self) -> float:
        return _TARGET_AFTER_OOM * self.peak_bytes if self.fits else FITS * self.job.device_bytes

    def _remedies(self) -> Iterator[Overrides]:
        """Ways to save memory, in order: slow the run down, lower the precision, change what is trained."""
        job, config = self.job, self.job.config
        yield from ({"eval.cache_tokens": tokens} for tokens in _halvings(config.eval.cache_tokens or 0))
        yield {"parallel.reshard_after_forward": True}
        fewer_tokens = _halvings(self.micro_batch_tokens)
        yield from ({"train.micro_batch_tokens": n} for n in fewer_tokens if n >= _EFFICIENT_TOKENS)
        if job.device_type == "cuda" and not (job.embedding_must_stay or self.offload_embedding):
            yield {"parallel.offload_embedding": True}
        yield from ({"parallel.recompute": mode} for mode in ("selective", "full"))
        yield {"parallel.keep_attention": False}
        if job.device_type == "cuda" and not _host_overflows(job, _offloading(self)):
            yield {"parallel.offload_activations": True}
        yield from ({"train.micro_batch_tokens": n} for n in fewer_tokens if n < _EFFICIENT_TOKENS)
        yield from ({"parallel.context": n} for n in divisors(job.ranks) if n > job.mesh.context)
        yield {"parallel.replicate": 1}
        if job.since_ampere and not job.policy.loss_scaling:  # bf16 weights cannot take a scaled loss
            narrower = ["bf16-mixed", "bf16-pure"] if job.policy.name == "fp32" else ["bf16-pure"]
            yield from ({"precision.policy": name} for name in narrower)
        if config.optimizer.name == "adamw":
            yield {"optimizer.name": "adamw8bit"}
        if job.teacher and not job.teacher.quantize:
            yield {"distill.quantize": "nf4"}
        if config.adapter:
            yield {"model.quantize": "nf4"}
        if job.device_type == "cuda":
            yield {"parallel.cpu_offload": True}
        if config.adapter is None:
            yield from ({"adapter.rank": 16}, {"adapter.rank": 16, "model.quantize": "nf4"})
        lengths = {"data.max_seq_len": job.longest}
        if sampling := config.needs.sampling:
            lengths[f"{sampling.section}.max_tokens"] = sampling.max_tokens
        shorter = [(length, key) for key, longest in lengths.items() for length in _halvings(longest)]
        yield from ({key: length} for length, key in sorted(shorter, reverse=True))

    def _is_enough(self, remedies: list[Overrides]) -> bool:
        job, overrides = self.job, reduce(or_, remedies)
        config = job.config.replace({"precision.policy": job.policy.name} | overrides)
        policy = resolve_policy(config.precision, job.device_type)
        changed = replace(
            job,
            config=config,
            policy=policy,
            longest=min(job.longest, config.data.max_seq_len or job.longest),
        )
        if job.teacher and config.distill.quantize:
            changed = replace(changed, teacher=replace(job.teacher, quantize="nf4"))
        newly_offloaded = 0 if job.config.parallel.cpu_offload else changed.offloaded_bytes
        host_has_room = newly_offloaded <= _HOST_PER_DEVICE_BYTE * job.device_bytes
        return host_has_room and Plan.of(changed).peak_bytes <= self._limit


def _halvings(tokens: int) -> list[int]:
    return [tokens >> count for count in range(1, 7) if tokens >> count >= _SMALLEST_TOKENS]


def _host_bytes(job: Job, layout: Layout) -> int:
    embedding = job.embedding.nbytes * layout.offload_embedding
    return job.offloaded_bytes + embedding + Activations(job, layout).on_host


def _host_overflows(job: Job, layout: Layout) -> bool:
    return _host_bytes(job, layout) > _HOST_PER_DEVICE_BYTE * job.device_bytes


def _offloading(layout: Layout) -> Layout:
    return Layout(layout.micro_batch_tokens, "full", True, offload_activations=True)


def _fastest_layout(job: Job) -> Layout:
    """The first of the leaner and leaner layouts that fits, or the last. Then any speedups that fit."""

    def within(share: float, layout: Layout) -> bool:
        return peak_usage(job, layout).total <= share * job.device_bytes

    for layout in _leaner_layouts(job):
        if within(FITS, layout):
            break
    parallel, on_gpu = job.config.parallel, job.device_type == "cuda"

    # From this length on, attention is about a seventh of a block's forward pass.
    if parallel.keep_attention is None and layout.recompute != "none" and job.longest >= 2 * job.args.dim:
        ways = [keeping := replace(layout, keep_attention=True)]
        if on_gpu and parallel.offload_activations is None:
            ways.append(replace(keeping, offload_activations=True))
        # For speed alone, the host is not asked for more than the device has.
        modest = (way for way in ways if Activations(job, way).on_host <= job.device_bytes)
        layout = next((way for way in modest if within(ROOMY, way)), layout)
    # On one CPU, gathered weights are a second copy that saves no traffic.
    gathering_pays = on_gpu or job.mesh.shard > 1 or job.config.adapter is not None
    if (
        parallel.reshard_after_forward is None
        and gathering_pays
        and within(ROOMY, gathered := replace(layout, reshard_after_forward=False))
    ):
        layout = gathered
    if job.config.train.micro_batch_tokens:
        return layout
    # A budget that ends the tiling of long sequences may take less memory than a smaller one.
    limit = max(ROOMY * job.device_bytes, peak_usage(job, layout).total)
    tokens = layout.micro_batch_tokens
    while tokens < _largest_tokens(job):
        tokens *= 2
        if peak_usage(job, larger := replace(layout, micro_batch_tokens=tokens)).total <= limit:
            layout = larger
    return layout


def _leaner_layouts(job: Job) -> Iterator[Layout]:
    """The settings that the config leaves open are given up one after another, cheapest first."""
    parallel, tokens, on_gpu = (
        job.config.parallel,
        job.config.train.micro_batch_tokens,
        job.device_type == "cuda",
    )
    modes = get_args(Recompute) if parallel.recompute == "auto" else (parallel.recompute,)
    layout = Layout(
        tokens or min(_EFFICIENT_TOKENS, _largest_tokens(job)),
        modes[0],
        parallel.reshard_after_forward is not False,
        keep_attention=bool(parallel.keep_attention),
        offload_activations=bool(parallel.offload_activations),
        offload_embedding=job.asks_for_host_embedding,
    )
    if layout.recompute == "none" or not job.config.model.quantize:  # one who asks for both has no room
        yield layout
    # Generation is much slower with it on the host.
    if (
        parallel.offload_embedding is None
        and on_gpu
        and not (job.embedding_must_stay or job.config.generates)
    ):
        layout = replace(layout, offload_embedding=True)
    for mode in modes:
        yield (layout := replace(layout, recompute=mode))
    if parallel.offload_activations is None and on_gpu and layout.recompute != "none":
        offloading = replace(layout, offload_activations=True)
        if not _host_overflows(job, offloading):
            yield (layout := offloading)
    for fewer in [] if tokens else _halvings(layout.micro_batch_tokens):
        smaller = replace(layout, micro_batch_tokens=fewer)
        if peak_usage(job, smaller).total >= peak_usage(job, layout).total:
            break
        yield (layout := smaller)


def _largest_tokens(job: Job) -> int:
    """A CPU gains nothing from large micro-batches, unless each has to compute a long prefix again."""
    if job.device_type == "cuda":
        return _LARGEST_GPU_TOKENS
    return next((tokens for tokens in _CPU_TOKENS if tokens >= 8 * job.shared_prefix), _CPU_TOKENS[-1])
