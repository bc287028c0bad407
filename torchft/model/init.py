"""Starting values that are the same on any number of ranks."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from torchft.model.args import ModelArgs
from torchft.seeds import derive_seed

_PIECE = 2**22  # values from one generator, which runs on one thread


def initial_value(name: str, shape: Sequence[int], args: ModelArgs, seed: int) -> Tensor:
    """A whole parameter in fp32, from the seed and its name, by the rules of transformers and PEFT."""
    value = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    if name.endswith(("lora_B", "bias")):
        return value.zero_()
    if name.endswith("norm.weight"):
        return value.fill_(1)

    def fill(index: int, piece: Tensor) -> None:
        generator = torch.Generator().manual_seed(derive_seed(seed, name) + index)
        if name.endswith("lora_A"):
            piece.uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
        else:
            piece.normal_(0, args.init_std, generator=generator)

    pieces = value.view(-1).split(_PIECE)
    if len(pieces) == 1:  # an adapter's hundreds of small tensors are not worth a thread each
        fill(0, *pieces)
        return value
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(len(pieces)), pieces))
    return value
