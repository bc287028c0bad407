"""A module and its optimizer as Stateful objects whose names do not depend on the layout."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful

from torchft.errors import CheckpointError


class ModelState(Stateful):
    """A module's parameters and buffers, or with `trainable_only` just the parameters that train.

    A tied weight is held once, under its first name.
    """

    def __init__(self, module: nn.Module, *, trainable_only: bool = False) -> None:
        self.module = _unwrap(module)
        self.trainable_only = trainable_only

    def state_dict(self) -> dict[str, Any]:
        entries = _entries(self.module)
        state = {name: entries[key] for key, name in _saved_names(entries).items()}
        if not self.trainable_only:
            return state
        trainable = {id(parameter) for parameter in self.module.parameters() if parameter.requires_grad}
        if not trainable <= set(map(id, state.values())):
            raise CheckpointError("the module's state_dict hides parameters that train. Save it whole")
        return {name: value for name, value in state.items() if id(value) in trainable}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if unmatched := state.keys() ^ self.state_dict().keys():
            raise CheckpointError(f"the state and the module differ in: {', '.join(sorted(unmatched))}")
        entries = _entries(self.module)
        for key, name in _saved_names(entries).items():
            entries[key] = state.get(name, entries[key])
        self.module.load_state_dict(entries)


class OptimizerState(Stateful):
    """An optimizer's state for each parameter of `module`, by name. Hyperparameters stay as they are built.

    Saving takes the state as it is, so it has no side effect. Loading allocates what the checkpoint holds.
    """

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise CheckpointError("LBFGS keeps no state for each parameter, so it cannot be checkpointed")
        self.module = _unwrap(module)
        self.optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        state = {name: self.optimizer.state.get(parameter, {}) for name, parameter, _ in self._parameters()}
        scheduled = {str(place): _scheduled(group) for place, group in enumerate(self.optimizer.param_groups)}
        return {"state": state, "scheduled": scheduled}

    def ready_for(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A state dict to load `saved` into. A fresh optimizer's own is empty, and would take nothing."""
        live = self.state_dict()
        for name, parameter, group in self._parameters():
            # A parameter that had never had a gradient was saved without state, and goes on without.
            if saved.get("state", {}).get(name) == {}:
                live["state"][name] = {}
            elif not live["state"][name]:
                live["state"][name] = self._allocate(parameter, group)
        return live

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Not through the optimizer's own load_state_dict, which casts the state to the parameters' dtype.
        for name, parameter, _ in self._parameters():
            self.optimizer.state[parameter] = state["state"].get(name, {})
        for place, group in enumerate(self.optimizer.param_groups):
            scheduled = state["scheduled"].get(str(place), {})
            group.update({key: scheduled[key] for key in scheduled.keys() & _scheduled(group).keys()})

    def _parameters(self) -> list[tuple[str, torch.Tensor, dict[str, Any]]]:
        entries = _entries(self.module)
        names = {id(entries[key]): name for key, name in _saved_names(entries).items()}
        found = []
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise CheckpointError(
                        "the optimizer has a parameter that is not the module's. Build it from this "
                        "module, after sharding"
                    )
                if parameter.requires_grad or self.optimizer.state.get(parameter):
                    found.append((names[id(parameter)], parameter, group))
        return found

    @torch.no_grad()
    def _allocate(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Only a step makes state. So a twin of the optimizer takes one, without hooks, and it is undone."""
        twin = object.__new__(type(self.optimizer))
        vars(twin).update(vars(self.optimizer))
        place = next(place for place, each in enumerate(group["params"]) if each is parameter)
        alone = {key: [group[key][place]] for key in ("params", "param_names") if key in group}
        twin.state, twin.param_groups = defaultdict(dict), [group | alone]
        value, gradient, zeros = parameter.clone(), parameter.grad, torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if isinstance(twin, torch.optim.SparseAdam) else zeros
        try:
            inspect.unwrap(type(twin).step)(twin)
        finally:
            parameter.copy_(value)
            parameter.grad = gradient
        return twin.state[parameter]


def _scheduled(group: dict[str, Any]) -> dict[str, Any]:
    """What a torch LRScheduler sets in this group, and does not set again when its own state is loaded."""
    keys = ["lr"] if "initial_lr" in group else []
    keys += ["momentum", "betas"] if "base_momentum" in group else []
    return {key: group[key] for key in keys if key in group}


def _unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    return _unwrap(module._orig_mod) if hasattr(module, "_orig_mod") else module  # type: ignore[arg-type]


def _entries(module: nn.Module) -> dict[str, Any]:
    # Unlike named_parameters, state_dict makes FSDP put its shards back first.
    return module.state_dict(keep_vars=True)


def _saved_names(entries: dict[str, Any]) -> dict[str, str]:
    """Each entry's key and the name that it is saved under, without the later names of tied tensors."""
    first_keys: dict[object, str] = {}
    for key, value in entries.items():
        first_keys.setdefault(id(value) if isinstance(value, torch.Tensor) else key, key)
    return {key: key.replace("_orig_mod.", "") for key in first_keys.values()}
