"""The private torch APIs that torchft relies on. Only kernels/ has others, behind its start-up check."""

import pkgutil
from typing import Any

import torch

from torchft.errors import UserError

TESTED_VERSIONS = "2.11 and 2.13"

_PATHS = {
    "StorageInfo": "torch.distributed.checkpoint.filesystem:_StorageInfo",
    "FileReader": "torch:_C.PyTorchFileReader",
    "clear_sharding_cache": "torch.distributed.tensor.debug:_clear_sharding_prop_cache",
    "foreach_mul_": "torch:_foreach_mul_",
    "foreach_norm": "torch:_foreach_norm",
    "has_global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "set_allocator_settings": "torch:_C._accelerator_setAllocatorSettings",
}


def __getattr__(name: str) -> Any:
    """Import these by name, so that a missing one shows at the start and not at the first save."""
    if name not in _PATHS:
        raise AttributeError(name)
    try:
        return pkgutil.resolve_name(_PATHS[name])
    except (ImportError, AttributeError):
        raise UserError(
            f"torch {torch.__version__} lacks {_PATHS[name].replace(':', '.')}, which torchft needs. "
            f"Install a version that it is tested with: {TESTED_VERSIONS}"
        ) from None
