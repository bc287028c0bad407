"""This module calls a program's callbacks. `callbacks.py` has the public classes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

from torchft.errors import UserError

HOOKS = ("on_start", "on_step", "on_eval", "on_checkpoint", "on_end")


class SetsKeys:
    """A base for a callback that does its work by setting keys of the run's config."""

    config_overrides: dict[str, Any]


class Hooks:
    """`Hooks` calls the hooks of a Trainer's callbacks, each with `trainer` as its first argument."""

    def __init__(self, callbacks: Iterable[object], trainer: object) -> None:
        self._callbacks = list(callbacks)
        self._trainer = trainer
        for callback in self._callbacks:
            _check_callback(callback)
        # An error has kept a callback with a state from a call, so that state is no longer the run's.
        self.state_has_missed_a_call = False

    def call(self, hook: str, *details: object) -> None:
        """Call this hook of each callback that has it."""
        callbacks = [each for each in self._callbacks if getattr(each, hook, None)]
        for index, callback in enumerate(callbacks):
            try:
                getattr(callback, hook)(self._trainer, *details)
            except BaseException:
                if any(isinstance(each, Stateful) for each in callbacks[index:]):
                    self.state_has_missed_a_call = True
                raise

    @property
    def config_overrides(self) -> dict[str, Any]:
        """The config keys that callbacks set, with their values."""
        setters = [each for each in self._callbacks if isinstance(each, SetsKeys)]
        return {key: value for each in setters for key, value in each.config_overrides.items()}

    @property
    def states(self) -> dict[str, Stateful]:
        """The callbacks that have a state, by their parts of a checkpoint.

        Those are named by class, so that the order of different callbacks does not matter.
        """
        states = {}
        seen = Counter[str]()
        for callback in self._callbacks:
            if isinstance(callback, Stateful):
                name = type(callback).__name__
                seen[name] += 1
                states[f"callback.{name}" if seen[name] == 1 else f"callback.{name}.{seen[name]}"] = callback
        return states

    @property
    def may_act_on_evaluations(self) -> bool:
        """Whether a program's own callback hears of evaluations, or has a state that one could change."""
        return any(
            (hasattr(each, "on_eval") or isinstance(each, Stateful))
            and not type(each).__module__.startswith("torchft.")
            for each in self._callbacks
        )


def _check_callback(callback: object) -> None:
    """Refuse a callback that would never be called, or with a method that only looks like a hook."""
    methods = [name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))]
    if unknown := [name for name in methods if name not in HOOKS]:
        fault = f"{type(callback).__name__}.{unknown[0]} would never be called"
    elif isinstance(callback, type):
        fault = f"{callback.__name__} is a class, and a callback is an instance of one"
    elif not (isinstance(callback, Stateful) or any(hasattr(callback, name) for name in HOOKS)):
        fault = f"{callback!r} has no hook"
    else:
        return
    raise UserError(f"{fault}. A callback's hooks are {', '.join(HOOKS)}")
