"""Fine-tune Llama models in plain PyTorch. What `__all__` names is public; the rest is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from torchft.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    ModelError,
    StorageError,
    TorchftError,
    TrainingError,
    UserError,
)

if TYPE_CHECKING:
    from torchft.checkpoint.manager import CheckpointManager
    from torchft.checkpoint.states import ModelState, OptimizerState
    from torchft.config import Config
    from torchft.model.llama import Llama
    from torchft.precision import DtypePolicy
    from torchft.runs.saved import load_model
    from torchft.train.callbacks import Callback, EarlyStopping
    from torchft.train.objectives import Objective
    from torchft.train.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "Callback",
    "CheckpointError",
    "CheckpointManager",
    "Config",
    "ConfigError",
    "DataError",
    "DtypePolicy",
    "EarlyStopping",
    "Llama",
    "ModelError",
    "ModelState",
    "Objective",
    "OptimizerState",
    "StorageError",
    "TorchftError",
    "Trainer",
    "TrainingError",
    "UserError",
    "load_model",
]

# Imported on first use, so that help and config errors do not wait for torch.
_HOMES = {
    "Callback": "train.callbacks",
    "CheckpointManager": "checkpoint.manager",
    "Config": "config",
    "DtypePolicy": "precision",
    "EarlyStopping": "train.callbacks",
    "Llama": "model.llama",
    "ModelState": "checkpoint.states",
    "Objective": "train.objectives",
    "OptimizerState": "checkpoint.states",
    "Trainer": "train.trainer",
    "load_model": "runs.saved",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchft' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchft.{_HOMES[name]}"), name)
