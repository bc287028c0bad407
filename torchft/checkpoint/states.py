"""A module and its optimizer as Stateful objects, with keys that do not depend on sharding or wrappers."""

import inspect
import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from torchft.errors import CheckpointError
from torchft.optim.allocating import AllocatingOptimizer

_SCHEDULER_KEYS = {
    "lr",
    "initial_lr",
    "max_lr",
    "min_lr",
    "swa_lr",
    "momentum",
    "base_momentum",
    "max_momentum",
}
_SAVED_KEYS = {"state", "param_groups", "version"}  # of an optimizer's own state dict
_NOT_SEARCHED = (torch.Tensor, nn.Module, type, ModuleType, logging.Logger)
_SEARCH_DEPTH = 4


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


class AdaptiveState(Stateful):
    """A state whose keys depend on what was saved. Other states must have the saved keys before loading."""

    @abstractmethod
    def template(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state dict to load `saved` into. A value of None takes whatever was saved for it."""


class OptimizerState(AdaptiveState):
    """An optimizer's state for each parameter of `module`, by name. Hyperparameters stay as they are built.

    Optimizers that it holds, and counters that it keeps in its groups, are saved too. Saving takes the state
    as it is, so it has no side effect. Loading allocates what the checkpoint holds.
    """

    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise CheckpointError("LBFGS keeps no state for each parameter, so it cannot be checkpointed")
        self.module = _unwrap(module)
        self.optimizer = optimizer
        self._first_groups = [dict(group) for group in optimizer.param_groups]
        self._trained = {
            weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad
        }
        self.inner: dict[str, OptimizerState] = {}
        self._find_inner()
        own = optimizer.state_dict() if hasattr(optimizer, "state_dict") else {}
        if lost := [key for key, value in own.items() if key not in _SAVED_KEYS and not _is_covered(value)]:
            raise CheckpointError(
                f"{type(optimizer).__name__} keeps state that a checkpoint would lose: "
                f"{', '.join(map(str, lost))}. Keep it in `state`, or as numbers in `param_groups`"
            )

    def state_dict(self) -> dict[str, Any]:
        state = {name: self._state.get(parameter, {}) for name, parameter, _ in self._parameters()}
        scheduled = {}
        for index, group in enumerate(self.optimizer.param_groups):
            changed = _changed(self._first_groups[index] if index < len(self._first_groups) else {}, group)
            scheduled[str(index)] = _scheduled(group) | ({"changed": changed} if changed else {})
        self._find_inner()  # one that is made in a step fails a resume, which beats being left out
        inner = {name: each.state_dict() for name, each in self.inner.items()}
        return {"state": state, "scheduled": scheduled} | ({"inner": inner} if inner else {})

    def template(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A fresh optimizer has no state to load into, so allocate it."""
        live = self.state_dict()
        for name, parameter, group in self._parameters():
            # A parameter that had never had a gradient was saved without state, and goes on without.
            if saved.get("state", {}).get(name) == {}:
                live["state"][name] = {}
            elif not live["state"][name]:
                live["state"][name] = self._allocate(parameter, group)
                if not type(self.optimizer).__module__.startswith("torch."):
                    live["state"][name] |= _late_entries(
                        saved.get("state", {}).get(name, {}), live["state"][name], parameter
                    )
        for name, each in self.inner.items():
            live["inner"][name] = each.template(saved.get("inner", {}).get(name, {}))
        return live

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Not through the optimizer's own load_state_dict, which casts the state to the parameters' dtype.
        for name, parameter, _ in self._parameters():
            self._state[parameter] = state["state"].get(name, {})
        for index, group in enumerate(self.optimizer.param_groups):
            scheduled = state["scheduled"].get(str(index), {})
            group.update({key: scheduled[key] for key in scheduled.keys() & _scheduled(group).keys()})
            group.update(scheduled.get("changed", {}))
        for name, saved in state.get("inner", {}).items():
            self.inner[name].load_state_dict(saved)

    def _find_inner(self) -> None:
        for name, inner in _held_optimizers(self.optimizer).items():
            if name not in self.inner and inner.state is not self._state:
                self.inner[name] = _InnerState(self.module, inner)

    @property
    def _state(self) -> dict[torch.Tensor, Any]:
        return getattr(self.optimizer, "state", {})  # a wrapper of other optimizers may have none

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
                if parameter.requires_grad or parameter in self._trained or self._state.get(parameter):
                    found.append((names[id(parameter)], parameter, group))
        return found

    @torch.no_grad()
    def _allocate(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Most create state only in `step`. So step a copy, without hooks, and restore the weight."""
        if isinstance(self.optimizer, AllocatingOptimizer):
            return self.optimizer.initial_state(parameter)
        sharing = [each for each in _held_optimizers(self.optimizer).values() if each.state is self._state]
        owner = sharing[0] if sharing else self.optimizer
        clone = object.__new__(type(owner))
        vars(clone).update(vars(owner))
        index = next(index for index, each in enumerate(group["params"]) if each is parameter)
        alone = {key: [group[key][index]] for key in ("params", "param_names") if key in group}
        clone.state, clone.param_groups = defaultdict(dict), [group | alone]
        value, gradient, zeros = parameter.clone(), parameter.grad, torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if isinstance(clone, torch.optim.SparseAdam) else zeros
        try:
            inspect.unwrap(type(clone).step)(clone)
        finally:
            parameter.copy_(value)
            parameter.grad = gradient
        return clone.state[parameter]


class _InnerState(OptimizerState):
    def _find_inner(self) -> None:
        """The outermost finds them all. One over other tensors, such as master weights, is refused."""
        self._parameters()


def _held_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Those that its attributes lead to, through containers and other objects, each with its path."""
    found, seen = {}, {id(optimizer)}

    def search(items: Iterable[tuple[Any, Any]], path: tuple[Any, ...]) -> None:
        for position, (key, value) in enumerate(items):
            if (
                id(value) in seen
                or (isinstance(key, str) and key in _SAVED_KEYS)
                or isinstance(value, _NOT_SEARCHED)
            ):
                continue
            seen.add(id(value))
            here = (*path, key if isinstance(key, str | int) else position)
            if isinstance(value, Optimizer):
                found[".".join(map(str, here))] = value
            if len(here) < _SEARCH_DEPTH:
                held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                search(enumerate(value) if isinstance(value, list | tuple) else list(held.items()), here)

    search(vars(optimizer).items(), ())
    return found


def _is_covered(value: Any) -> bool:
    """Whether a part of an optimizer's own state dict is only a label, or inner optimizers' state dicts."""
    if isinstance(value, dict) and "param_groups" not in value:
        value = list(value.values())
    return (
        bool(value) and all(map(_is_covered, value))
        if isinstance(value, list | tuple)
        else isinstance(value, str | dict)
    )


def _late_entries(saved: dict[str, Any], live: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """Room for state that a first step does not make, as Lookahead's. In `saved`, a tensor is its name."""
    late = {key: value for key, value in saved.items() if key not in live}
    return {key: torch.empty_like(parameter) if str(x).endswith(f".{key}") else x for key, x in late.items()}


def _changed(before: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """The numbers that an optimizer has written into a group itself, such as a step count."""
    return {
        key: value
        for key, value in group.items()
        if isinstance(value, int | float) and value != before.get(key) and key not in _SCHEDULER_KEYS
    }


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
    # Unlike named_parameters, state_dict makes FSDP reshard first.
    return module.state_dict(keep_vars=True)


def _saved_names(entries: dict[str, Any]) -> dict[str, str]:
    """Map each key to the name that it is saved under. A tied tensor keeps only its first key."""
    first_keys: dict[object, str] = {}
    for key, value in entries.items():
        first_keys.setdefault(id(value) if isinstance(value, torch.Tensor) else key, key)
    return {key: key.replace("_orig_mod.", "") for key in first_keys.values()}
