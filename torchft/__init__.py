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
    from torchft.checkpoint.store import Checkpoint
    from torchft.config import Config
    from torchft.metrics.logger import EvalMetrics, StepMetrics
    from torchft.model.batch import MicroBatch
    from torchft.model.head import Head
    from torchft.model.transformer import Llama
    from torchft.objectives.objective import Objective
    from torchft.precision import DtypePolicy
    from torchft.pretrained.export import export
    from torchft.pretrained.generate import generate
    from torchft.pretrained.saved_model import load_model
    from torchft.train.callbacks import Callback, EarlyStopping
    from torchft.train.trainer import Trainer

__version__ = "0.2.0"

__all__ = [
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "Config",
    "ConfigError",
    "DataError",
    "DtypePolicy",
    "EarlyStopping",
    "EvalMetrics",
    "Head",
    "Llama",
    "MicroBatch",
    "ModelError",
    "ModelState",
    "Objective",
    "OptimizerState",
    "StepMetrics",
    "StorageError",
    "TorchftError",
    "Trainer",
    "TrainingError",
    "UserError",
    "export",
    "generate",
    "load_model",
]

# Imported on first use, so that help and config errors do not wait for torch.
_HOMES = {
    "Callback": "train.callbacks",
    "Checkpoint": "checkpoint.store",
    "CheckpointManager": "checkpoint.manager",
    "Config": "config",
    "DtypePolicy": "precision",
    "EarlyStopping": "train.callbacks",
    "EvalMetrics": "metrics.logger",
    "Head": "model.head",
    "Llama": "model.transformer",
    "MicroBatch": "model.batch",
    "ModelState": "checkpoint.states",
    "Objective": "objectives.objective",
    "OptimizerState": "checkpoint.states",
    "StepMetrics": "metrics.logger",
    "Trainer": "train.trainer",
    "export": "pretrained.export",
    "generate": "pretrained.generate",
    "load_model": "pretrained.saved_model",
}


if not TYPE_CHECKING:  # which would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'torchft' has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchft.{_HOMES[name]}"), name)
