"""`materialize`, the one way from a recipe and weights to a live model.

The model in training, a teacher, a reference and what `load_model` returns all come from it.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from torchft.config import ParallelConfig
from torchft.distributed.fsdp import Sharding, parallelize
from torchft.distributed.process_groups import World
from torchft.formats.source import ModelSource
from torchft.formats.weights import Weights, combine_hashes, hash_shard, sample_hash
from torchft.kernels.selection import Check, Selection, select_kernels
from torchft.kernels.startup_check import Checks
from torchft.model.execution import Execution
from torchft.model.recipe import ModelRecipe
from torchft.model.transformer import Llama
from torchft.precision import DtypePolicy
from torchft.pretrained.loading import copy_weights
from torchft.pretrained.transforms import RandomWeights


@dataclass(frozen=True)
class OnRanks:
    """The place of a model that FSDP shards over a run's ranks."""

    world: World
    parallel: ParallelConfig
    reduce_once: bool = False  # gradients are reduced only after a step's last micro-batch


@dataclass(frozen=True)
class LiveModel:
    """A model with its weights on a device, and what was chosen for it on the way."""

    model: Llama
    sharding: Sharding | None  # None for a model that is whole on one device
    kernels: Selection


def materialize(
    recipe: ModelRecipe,
    weights: Weights | None,
    policy: DtypePolicy,
    place: OnRanks | torch.device,
    execution: Execution | None = None,
    *,
    source: ModelSource | None = None,
    check_options: Mapping[str, Any] | None = None,
    kernel_options: Mapping[str, Any] | None = None,
) -> LiveModel:
    """Choose the model's kernels, then build, shard and allocate it, and copy in each rank's `weights`.

    Without `weights` the parameters are left unset, for a checkpoint to fill. `source` has the weights that
    the recipe keeps packed. `execution` gets the chosen kernels. The options go to `Checks` and to
    `select_kernels`. On ranks, this is a collective.
    """
    on_ranks = place if isinstance(place, OnRanks) else None
    device = place.world.device if isinstance(place, OnRanks) else place

    def on_all_ranks(check: Check) -> list[str | None]:
        if on_ranks is None:
            return [check()]
        with on_ranks.world.ranks.slow_phase():  # compiling takes long, and longer on some ranks
            fault = check()
        return on_ranks.world.ranks.all_gather(fault)

    # The checks come first, while the device has room for them.
    checks = Checks(recipe.args, partial(recipe.build, policy), device, policy.compute, **check_options or {})
    # The choice of FlashAttention holds for the whole process, so only the model in training makes it.
    trains = recipe.use == "training"
    kernels = select_kernels(checks, switch_flash=trains, on_all_ranks=on_all_ranks, **kernel_options or {})
    if trains and device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)

    model = recipe.build(policy)
    model.execution = replace(execution or Execution(), kernels=kernels.model)
    sharding = None
    if on_ranks:
        sharding = parallelize(
            model, on_ranks.world, on_ranks.parallel, policy, reduce_once=on_ranks.reduce_once
        )
    model.to_empty(device="cpu" if on_ranks and on_ranks.parallel.cpu_offload else device)
    if weights is not None:
        with on_ranks.world.ranks.slow_phase() if on_ranks else nullcontext():
            copy_weights(model, weights, policy, source)
    model.execution.prepare(model.blocks)
    return LiveModel(model, sharding, kernels)


@contextmanager
def fingerprinting(weights: Weights, world: World, subject: str) -> Iterator[Callable[[], str]]:
    """Hash this rank's share of `weights` in a thread while the block runs, and so while they are loaded.

    Yields the collective that waits for all ranks' hashes, and returns the fingerprint. `subject` names the
    weights in the error for ranks that have different ones.
    """
    with world.ranks.slow_phase():
        sample = sample_hash(weights)
    # Each rank hashes only a share for the fingerprint, which therefore cannot tell their copies apart.
    world.check_same({subject: sample})
    with ThreadPoolExecutor(1) as thread:
        hashing = thread.submit(hash_shard, weights, world.rank, world.size)

        def own_hashes() -> Any:
            with world.ranks.slow_phase():
                return hashing.result()

        if isinstance(weights, RandomWeights):
            own_hashes()  # they are drawn a tensor at a time, and two readers would draw each again
        yield lambda: combine_hashes(world.ranks.all_gather(own_hashes()))
