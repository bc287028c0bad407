"""Checkpoints that survive a kill at any instant, and load on any number of ranks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchft.checkpoint.manager import CheckpointManager
    from torchft.checkpoint.states import ModelState, OptimizerState
    from torchft.checkpoint.store import Checkpoint

__all__ = ["Checkpoint", "CheckpointManager", "ModelState", "OptimizerState"]

# Imported on first use, so that listing and verifying checkpoints does not wait for torch.
_HOMES = {
    "Checkpoint": "store",
    "CheckpointManager": "manager",
    "ModelState": "states",
    "OptimizerState": "states",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
