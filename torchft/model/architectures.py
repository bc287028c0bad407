"""The table of the models' classes. Most families are a `Llama`, and those with other blocks a subclass."""

from torchft.model.args import ModelArgs
from torchft.model.gemma4 import Gemma4
from torchft.model.transformer import Llama

_ARCHITECTURES = {kind.architecture: kind for kind in (Llama, Gemma4)}


def new_model(args: ModelArgs) -> Llama:
    """Build the model that `args` describe, on the default device."""
    return _ARCHITECTURES[args.architecture](args)
