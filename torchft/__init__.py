"""Fine-tune Llama models in plain PyTorch. What `__all__` names is public; the rest is internal."""

import lazy_loader

__version__ = "0.2.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that help and config errors
# do not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
