"""The one function that applies recomputation, compile and `fully_shard`."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from torchft.config import ParallelConfig
from torchft.model.llama import Llama
from torchft.model.tuning import compile_blocks, set_recompute
from torchft.precision import DtypePolicy


@dataclass(frozen=True)
class Sharding:
    """The FSDP groups whose weights change, and how they behave through a step."""

    groups: list[FSDPModule]
    stay_gathered: bool
    reduce_once: bool
    join_replicas_once: bool = False

    def before_micro_batch(self, last: bool) -> None:
        for group in self.groups:
            group.set_requires_gradient_sync(last or not self.reduce_once, recurse=False)
            if self.join_replicas_once:
                group.set_requires_all_reduce(last, recurse=False)
            group.set_reshard_after_backward(last or not self.stay_gathered, recurse=False)

    def release(self) -> None:
        """Drop gathered weights, which a forward without a backward leaves in place of the shards."""
        for group in self.groups:
            group.reshard()


def parallelize(
    model: Llama, mesh: DeviceMesh, config: ParallelConfig, policy: DtypePolicy, *, reduce_once: bool
) -> Sharding:
    """Shard a model that is on the meta device. `config` has its automatic choices made already."""
    assert config.recompute != "auto"
    set_recompute(model, config.recompute)
    if config.compile:
        compile_blocks(model)

    on_gpu = mesh.device_type == "cuda"
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(policy.compute, policy.reduce, cast_forward_inputs=False),
    }
    if config.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=on_gpu)

    def shard(module: nn.Module, reshard: bool, leave: set[nn.Parameter] | None = None) -> FSDPModule:
        fully_shard(module, reshard_after_forward=reshard, ignored_params=leave, **options)
        return cast(FSDPModule, module)

    blocks = list(model.model.layers)
    frozen = _weights(model, trainable=False)
    reshard = bool(config.reshard_after_forward)
    one_shard = mesh.size() == config.replicate

    if frozen and one_shard and not config.cpu_offload and policy.frozen == policy.compute:
        # There is nothing to gather, and FSDP would only keep a second copy of the base.
        return Sharding([shard(model, False, leave=frozen)], True, reduce_once)

    if frozen and not reshard:
        # The root takes the whole adapter, so that the blocks hold only weights that can stay gathered.
        root = shard(model, False, leave=_weights(model.model.layers, trainable=False))
        for block in blocks:
            shard(block, False, leave=_weights(block, trainable=True)).set_reshard_after_backward(False)
        return Sharding([root], True, reduce_once)

    groups = [shard(block, reshard) for block in blocks]
    if on_gpu and not one_shard:
        for group, following in pairwise(groups):
            group.set_modules_to_forward_prefetch([following])
    # Until the replicas are joined, a shard's gradient stays on the device in the reduce dtype.
    costs_no_memory = policy.reduce == policy.trainable and not config.cpu_offload
    return Sharding([*groups, shard(model, False)], not reshard, reduce_once, costs_no_memory)


def _weights(module: nn.Module, trainable: bool) -> set[nn.Parameter]:
    return {weight for weight in module.parameters() if weight.requires_grad == trainable}
