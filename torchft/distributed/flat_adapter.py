"""An adapter that no rank shards is kept in one flat buffer, in place of an FSDP group.

With a single shard FSDP has nothing to gather, but it still casts and copies an adapter's hundreds of small
tensors one by one while the GPU waits. Here a step casts them with one kernel, and their gradients are summed
and reduced as one tensor. The copies that the model computes with never move, so a CUDA graph can hold them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchft.distributed.process_groups import World
from torchft.precision import DtypePolicy


class FlatAdapter:
    """This is the `Sharding` of a model whose base is whole on every rank, and whose adapter is small.

    As under FSDP, the modules hold the optimizer's weights between steps. A forward pass puts copies in the
    compute dtype in their place, until `reshard`, or until a state dict is read or loaded.
    """

    def __init__(self, model: nn.Module, policy: DtypePolicy, world: World) -> None:
        """Prepare to keep the trainable weights in one flat buffer, in place of FSDP, where none is sharded.

        A forward pass swaps in copies in the compute dtype, which is called gathering, and `reshard` swaps
        the optimizer's weights back.
        """
        self._model = model
        self._policy = policy
        self._world = world
        # Where each trainable weight is registered. The lists below are in this order.
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.requires_grad
        ]
        # The model is still on the meta device, so the buffers are made at the first forward pass.
        self._weights: list[nn.Parameter] = []  # the optimizer's: views of `_flat_weights`
        self._copies: list[nn.Parameter] = []  # what a pass computes with: views of `_flat_copies`
        self._flat_weights = torch.empty(0)
        self._flat_copies = torch.empty(0)
        self._addresses: list[int] = []  # of the weights' data, to notice when a program replaces it
        self._is_gathered = False
        self._gradient: Tensor | None = None  # flat, summed over the step's micro-batches so far
        self._has_gradient = [False] * len(self._slots)
        self._add_hook()
        for module in {module for module, _ in self._slots}:
            module.register_state_dict_pre_hook(lambda *_: self.reshard())
            module.register_load_state_dict_pre_hook(lambda *_: self.reshard())

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Surround a forward and backward pass, and accumulate its gradients. The `last` reduces them."""
        yield
        self._collect_gradients()
        if last:
            self._hand_over_gradients()
            self.reshard()

    def reshard(self) -> None:
        """Put the optimizer's weights back in the modules, in place of the compute dtype's copies."""
        if self._is_gathered:
            self._place(self._weights)
        self._is_gathered = False

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Keep the compute dtype's copies in the modules for many forward passes, with no hook set."""
        self._gather()
        self._hook.remove()  # a model with a hook counts as customized, and is not recorded in a graph
        try:
            yield
        finally:
            self._add_hook()
            self.reshard()

    def _add_hook(self) -> None:
        """Make each forward pass of the model begin with `_gather`."""
        self._hook = self._model.register_forward_pre_hook(lambda *_: self._gather(), prepend=True)

    @torch.inference_mode(False)  # or training could not use what a first pass in that mode has made
    @torch.no_grad()
    def _gather(self) -> None:
        """Cast the optimizer's weights to the compute dtype, and put those copies in the modules.

        It stands for FSDP's all-gather where nothing is sharded. All the weights are views of one flat
        buffer, so that one kernel casts them.
        """
        if self._is_gathered:
            return
        if not self._weights:
            self._allocate()
        if self._addresses != [weight.data_ptr() for weight in self._weights]:
            self._move_into_buffer()
        self._flat_copies.copy_(self._flat_weights)
        for copy, weight in zip(self._copies, self._weights, strict=True):
            copy.requires_grad_(weight.requires_grad)  # a program may have frozen it
        self._place(self._copies)
        self._is_gathered = True

    def _allocate(self) -> None:
        """Create the two flat buffers: for the optimizer's weights, and for their compute dtype's copies."""
        self._weights = [module.get_parameter(name) for module, name in self._slots]
        self._flat_weights = self._weights[0].new_empty(sum(weight.numel() for weight in self._weights))
        self._flat_copies = torch.empty_like(self._flat_weights, dtype=self._policy.compute)
        self._copies = [nn.Parameter(view) for view in self._views(self._flat_copies)]

    def _move_into_buffer(self) -> None:
        """Make each weight a view of the buffer: at first, and after a program has assigned its `.data`."""
        for weight, view in zip(self._weights, self._views(self._flat_weights), strict=True):
            weight.data = view.copy_(weight)
        self._addresses = [weight.data_ptr() for weight in self._weights]

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Cut a flat buffer into one view for each trainable weight, in that weight's shape."""
        parts = flat.split([weight.numel() for weight in self._weights])
        return [part.view_as(weight) for part, weight in zip(parts, self._weights, strict=True)]

    def _place(self, weights: Sequence[nn.Parameter]) -> None:
        """Register `weights` in the modules as their trainable parameters, one for each of `_slots`."""
        for (module, name), weight in zip(self._slots, weights, strict=True):
            module.register_parameter(name, weight)

    def _collect_gradients(self) -> None:
        """Add a micro-batch's gradients to the step's, in the dtype that they are reduced in."""
        parts = []
        for index, copy in enumerate(self._copies):
            if copy.grad is None:  # a program has frozen it, or dropped its module
                parts.append(copy.new_zeros(copy.numel()))
            else:
                parts.append(copy.grad.flatten())
                self._has_gradient[index] = True
            copy.grad = None
        if self._gradient is None:
            self._gradient = torch.cat(parts).to(self._policy.reduce)
        else:
            self._gradient += torch.cat(parts)

    def _hand_over_gradients(self) -> None:
        """Give the optimizer's weights their gradients: as under FSDP, the mean over the ranks."""
        assert self._gradient is not None
        if self._world.size > 1:
            replicas = self._world.device_mesh.get_group("replicate")
            dist.all_reduce(self._gradient.div_(replicas.size()), group=replicas)
        views = self._views(self._gradient.to(self._policy.trainable))
        # A weight that any rank has used is updated by all of them, or the replicas would drift apart.
        used = self._world.ranks.any(*self._has_gradient)
        for weight, view in compress(zip(self._weights, views, strict=True), used):
            weight.grad = view
        self._gradient = None
        self._has_gradient = [False] * len(self._slots)
