"""A second model that only runs, a teacher or a reference: sharded like the first, and never saved."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torchft.distributed.fsdp import parallelize
from torchft.formats.weights import Weights, combine_hashes, hash_shard, sample_hash
from torchft.kernels.selection import select_kernels
from torchft.kernels.startup_check import Checks
from torchft.model.build import FrozenModel
from torchft.model.execution import Execution
from torchft.model.recompute import tile_size
from torchft.model.transformer import Llama
from torchft.pretrained.loading import copy_weights

if TYPE_CHECKING:
    from torchft.train.build import Run


def load_frozen(run: "Run", frozen: FrozenModel, open_weights: Callable[[], Weights]) -> tuple[Llama, str]:
    """The model, and the fingerprint of its weights. A collective."""
    world, policy = run.world, run.policy
    build = partial(frozen.build, policy=policy)
    checks = Checks(frozen.args, build, world.device, policy.compute)
    model = build(frozen.args)
    kernels = select_kernels(checks, switch_flash=False, on_all_ranks=run.on_all_ranks).model
    # It has no backward, so recomputation only makes it take long micro-batches in tiles.
    tile_tokens = tile_size(run.config.train.micro_batch_tokens, world.device.type)
    model.execution = Execution(kernels, recompute="full", tile_tokens=tile_tokens)
    parallel = run.config.parallel.model_copy(update={"reshard_after_forward": True})
    parallelize(model, world, parallel, policy, reduce_once=False)
    model.to_empty(device="cpu" if parallel.cpu_offload else world.device)
    with world.ranks.slow_phase():
        copy_weights(model, weights := open_weights(), policy)
        sample, hashes = sample_hash(weights), hash_shard(weights, world.rank, world.size)
    world.check_same({"the frozen model's weights": sample})
    return model, combine_hashes(world.ranks.all_gather(hashes))[:16]
