"""One optimizer step: forward and backward over the micro-batches, then the update."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torchft.config import OptimizerConfig
from torchft.data.loader import Batch
from torchft.distributed.device import peak_memory
from torchft.distributed.fsdp import Sharding
from torchft.distributed.process_groups import World
from torchft.distributed.shards import local_shard
from torchft.distributed.sums import Sums, read_later
from torchft.errors import UserError
from torchft.model.custom import CustomModel
from torchft.model.moe import ExpertLoad
from torchft.model.transformer import Llama
from torchft.objectives.objective import Objective, objective_sums
from torchft.optim.adamw import AdamW
from torchft.optim.loss_scaling import LossScale
from torchft.optim.registry import ParamGroups, parameter_groups
from torchft.torch_private import foreach_mul_, foreach_norm

Slot = tuple[nn.Module, str]  # where a parameter is: its module and attribute


@dataclass(frozen=True)
class StepResult:
    """It is the same on every rank."""

    loss: float
    extra: dict[str, float]
    grad_norm: float
    lr: float
    loss_scale: float | None
    computed_tokens: int
    flops: float
    peak_memory_bytes: int
    expert_load: dict[int, float]  # by layer

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


class Engine:
    """The model's parameters are sharded, and FSDP reduces their gradients. An objective's are replicated."""

    def __init__(
        self,
        model: Llama | CustomModel,
        sharding: Sharding,
        objective: Objective,
        make_optimizer: Callable[[ParamGroups], Optimizer],
        config: OptimizerConfig,
        world: World,
        loss_scale: LossScale | None,
    ) -> None:
        self.model, self.objective, self.loss_scale = model, objective, loss_scale
        self._sharding, self._world, self._max_grad_norm = sharding, world, config.max_grad_norm
        # By the names that they have now, which a module that a user wraps later would change.
        self.model_parameters = _trainable(model.named_parameters())
        self.objective_parameters = _replicate_parameters(objective, world)
        self._is_offloaded = any(weight.device != world.device for weight in self.model_parameters.values())
        self._slots = _parameter_slots(model)
        self._expert_load = ExpertLoad()  # of the step's micro-batches
        self._borrowed: set[Slot] = set()
        self.optimizer = make_optimizer(
            parameter_groups(self.model_parameters, config)
            + parameter_groups(self.objective_parameters, config)
        )
        self.updates_begun = 0  # by this process. While it stays the same, so do the weights
        self._peak_lrs = [group["lr"] for group in self.optimizer.param_groups]

    def step(self, batch: Batch, lr_factor: float) -> StepResult:
        """Train on one step's examples. A loss or gradient that is not finite changes nothing."""
        self.check_parameters()
        scale = self.loss_scale.value if self.loss_scale else 1.0
        weight = float(self.objective.weights(batch.supervised_tokens).sum())
        result = self._attempt(batch, weight, lr_factor, scale)
        # An overflow costs time and no examples: the step is taken again at a lower scale.
        while result.skipped and math.isfinite(result.loss) and scale > 1:
            result = self._attempt(batch, weight, lr_factor, scale := scale / 2)
        if self.loss_scale:
            self.loss_scale.update(None if result.skipped else scale)
        return result

    def _attempt(self, batch: Batch, weight: float, lr_factor: float, scale: float) -> StepResult:
        mesh = self._world.mesh
        # FSDP averages gradients over the ranks, and the step's loss is a sum over them. In fp16 that is
        # made up for after backward, where it cannot overflow.
        early, late = (1, mesh.size) if self.loss_scale else (mesh.size, 1)
        sums = self.accumulate(batch, scale * early / weight)
        sharded = [local_shard(each.grad) for each in self.model_parameters.values() if each.grad is not None]
        replicated = self._average_objective_gradients()
        sums.add({"_sharded": _sum_of_squares(sharded), "_replicated": _sum_of_squares(replicated)})
        sums.add({"_memory": peak_memory(self._world.device)})
        loads = self._expert_loads()
        sums.add({f"_load{layer}": load for layer, load in loads.items()})

        totals = sums.gather(self._world.ranks)
        squares = totals["_sharded"].sum() / mesh.replicate + totals["_replicated"][0]
        grad_norm = squares.sqrt() * late / scale
        gradient_factor = self._clip_factor(grad_norm) * late / scale
        read = read_later(totals | {"_norm": grad_norm[None], "_factor": gradient_factor[None]})
        for group, peak in zip(self.optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak * lr_factor
        self.updates_begun += 1
        # AdamW clips and skips on the device. Its update is queued before the host waits for the numbers, so
        # the device has work in the meantime. Any other optimizer is called once the host knows them.
        updates_first = isinstance(self.optimizer, AdamW) and not self._is_offloaded
        if updates_first:
            is_finite = totals["loss"].sum().isfinite() & grad_norm.isfinite()
            cast(AdamW, self.optimizer).step(gradient_factor=gradient_factor, skip=~is_finite)

        by_rank = read()
        means = {name: sum(values) / weight for name, values in by_rank.items() if not name.startswith("_")}
        result = StepResult(
            loss=means.pop("loss"),
            extra=means,
            grad_norm=by_rank["_norm"][0],
            lr=self._peak_lrs[0] * lr_factor,
            loss_scale=scale if self.loss_scale else None,
            computed_tokens=batch.tokens - int(sum(by_rank["_shared"])) // mesh.context,
            flops=sum(by_rank["_flops"]) / mesh.context,
            peak_memory_bytes=int(max(by_rank["_memory"])),
            expert_load={layer: by_rank[f"_load{layer}"][0] for layer in loads},
        )
        if not (updates_first or result.skipped):
            if (factor := by_rank["_factor"][0]) != 1.0:
                foreach_mul_(sharded + replicated, factor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return result

    def accumulate(self, batch: Batch, loss_factor: float) -> Sums:
        """Leave the gradient of `loss_factor` times the loss sum in the parameters."""
        sums = Sums(self._world.device)
        self._expert_load = ExpertLoad()
        counts_experts = isinstance(self.model, Llama) and self.model.args.n_experts
        model = partial(self.model, expert_load=self._expert_load) if counts_experts else self.model
        for number, micro_batch in enumerate(batch.micro_batches, 1):
            with self._sharding.micro_batch(last=number == len(batch.micro_batches)):
                on_device = micro_batch.to(self._world.device)
                results = objective_sums(model, on_device, self.objective)
                (results["loss"] * loss_factor).backward()
            sums.add(results)
            sums.add({"_shared": micro_batch.shared_tokens, "_flops": self.model.flops(micro_batch)})
        return sums

    @torch.no_grad()
    def weights_are_finite(self) -> bool:
        """This rank's shards."""
        weights = [*self.model_parameters.values(), *self.objective_parameters.values()]
        return all(local_shard(weight).isfinite().all() for weight in weights)

    @contextmanager
    def inference(self, *, gathered: bool = False) -> Iterator[None]:
        """Forward passes without dropout or gradients. FSDP cannot train after `inference_mode`."""
        self.check_parameters()
        # Only those in training mode: an objective may hold a teacher that must stay out of it.
        held = self.objective.modules() if isinstance(self.objective, nn.Module) else []
        training = [module for module in held if module.training]
        for module in [self.model, *training]:
            module.eval()
        try:
            with torch.no_grad(), self._sharding.gathered() if gathered else nullcontext():
                yield
        finally:
            self._sharding.reshard()
            self.model.train()
            for module in training:
                module.training = True

    def check_parameters(self) -> None:
        """Refuse a parameter that came after the optimizer, FSDP and the checkpoints were set up."""
        self._sharding.reshard()
        trained = {*self.model_parameters.values(), *self.objective_parameters.values()}
        owners = {getattr(*slot): slot for slot in self._slots}
        for slot, weight in _parameter_slots(self.model).items():
            if slot not in self._slots and (slot in self._borrowed or weight in owners):
                self._share(slot, owners.get(weight))
                continue
            original = self._slots.get(slot)
            # FSDP puts other tensors in place of frozen weights for as long as they stay gathered.
            is_original = weight is original or isinstance(original, DTensor)
            if weight not in trained and (weight.requires_grad or not is_original):
                raise _added_later(self.model, weight, "trainer.model")
        if isinstance(self.objective, nn.Module):
            for weight in _own_parameters(self.objective).values():
                if weight not in trained:
                    raise _added_later(self.objective, weight, "the objective")

    def _share(self, slot: Slot, owner: Slot | None) -> None:
        """A user's module has taken a weight. FSDP gathers that into its first module only, so pass it on."""
        if owner and slot not in self._borrowed:
            self._borrowed.add(slot)
            slot[0].register_forward_pre_hook(lambda *_: setattr(*slot, getattr(*owner)))

    def _expert_loads(self) -> dict[int, Tensor]:
        """By layer, the tokens of the busiest expert over those of the average one. A collective."""
        if not isinstance(self.model, Llama) or self._expert_load.tokens is None:
            return {}
        counts = self._sum_over_ranks(self._expert_load.tokens)
        loads = counts.amax(1) / counts.double().mean(1)
        return {layer: load for layer, load in enumerate(loads) if self.model.args.has_experts(layer)}

    def _average_objective_gradients(self) -> list[Tensor]:
        weights = list(self.objective_parameters.values())
        used = self._world.ranks.any(*(weight.grad is not None for weight in weights)) if weights else []
        gradients = []
        for weight in compress(weights, used):
            if weight.grad is None:  # on this rank
                weight.grad = torch.zeros_like(weight)
            gradients.append(self._sum_over_ranks(weight.grad).div_(self._world.size))
        return gradients

    def _sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self._world.size > 1:  # even for one rank, NCCL would take device memory for a communicator
            dist.all_reduce(tensor)
        return tensor

    def _clip_factor(self, grad_norm: Tensor) -> Tensor:
        if not self._max_grad_norm:
            return torch.ones_like(grad_norm)
        return (self._max_grad_norm / (grad_norm + 1e-6)).clamp(max=1)


def _trainable(named: Iterable[tuple[str, nn.Parameter]]) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in named if weight.requires_grad}


def _parameter_slots(model: nn.Module) -> dict[Slot, nn.Parameter]:
    return {
        (module, name): weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
    }


def _added_later(module: nn.Module, weight: nn.Parameter, place: str) -> UserError:
    name = next(name for name, each in module.named_parameters() if each is weight)
    return UserError(
        f"the parameter {name} was added to {place}, or unfrozen, after the Trainer was made, so it would "
        "not be trained, saved or exported. Give new parameters to an objective that is an nn.Module before "
        "you make the Trainer, and name base weights in adapter.also_train"
    )


def _own_parameters(objective: nn.Module) -> dict[str, nn.Parameter]:
    """Those that an objective trains. Sharded ones are a Trainer's, such as an open teacher's."""
    weights = _trainable(objective.named_parameters("objective"))
    return {name: weight for name, weight in weights.items() if not isinstance(weight, DTensor)}


def _replicate_parameters(objective: Objective, world: World) -> dict[str, nn.Parameter]:
    """Those that an objective trains, on this rank's device and with rank 0's values."""
    if not isinstance(objective, nn.Module) or not _own_parameters(objective):
        return {}
    if lazy := [name for name, weight in objective.named_parameters() if nn.parameter.is_lazy(weight)]:
        raise UserError(f"the objective's {lazy[0]} has no shape yet: give its layer a width")
    weights = _own_parameters(objective.to(world.device))
    world.check_same({name: list(weight.shape) for name, weight in weights.items()})
    for weight in weights.values():
        weight.data = weight.data.contiguous()
        if world.size > 1:
            dist.broadcast(weight.data, 0)
    return weights


def _sum_of_squares(tensors: list[Tensor]) -> Tensor | float:
    """Parts in fp32 and the rest in fp64, so that it does not drift with how the tensors are sharded."""
    if not tensors:
        return 0.0
    if tensors[0].is_cpu:  # whose norm of a whole tensor is off by up to 6e-5: the parts are rows
        norms = torch.cat(
            [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).reshape(-1) for x in tensors]
        )
    else:  # a few kernels for all the tensors, which sum in a tree
        norms = torch.stack(foreach_norm(tensors, dtype=torch.float32))
    return norms.double().square().sum()
