"""Starting values that are the same on any number of ranks."""

from collections.abc import Sequence

import torch

from torchft.model.args import ModelArgs
from torchft.seeds import derive_seed


def initial_value(name: str, shape: Sequence[int], args: ModelArgs, seed: int) -> torch.Tensor:
    """The whole of a parameter in fp32, from the seed and its name. The rules are transformers' and PEFT's."""
    value = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    if name.endswith(("lora_B", "bias")):
        return value.zero_()
    if name.endswith("norm.weight"):
        return value.fill_(1)
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if name.endswith("lora_A"):
        bound = shape[1] ** -0.5
        return value.uniform_(-bound, bound, generator=generator)
    return value.normal_(0, args.init_std, generator=generator)
