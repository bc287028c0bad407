"""Fine-tune Llama models in plain PyTorch. What `__all__` names is public; the rest is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchft.config import Config

__version__ = "0.1.0"

__all__ = ["Config"]

# Imported on first use, so that help and config errors do not wait for torch.
_HOMES = {"Config": "config"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchft' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchft.{_HOMES[name]}"), name)
