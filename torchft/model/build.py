"""From a config to a model on the meta device, and the starting values of its parameters."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from torchft.config import AdapterConfig, Config
from torchft.model.adapter import add_adapter
from torchft.model.args import ModelArgs
from torchft.model.linear import cast_weights, use_float8, use_nf4
from torchft.model.policy import refuse_unfit_policy
from torchft.model.transformer import Llama
from torchft.precision import DtypePolicy, DtypeSupport
from torchft.seeds import derive_seed

_VALUES_PER_GENERATOR = 2**22  # a generator runs on one thread


def build_model(args: ModelArgs, config: Config, policy: DtypePolicy) -> Llama:
    """Build a run's model on the meta device, with its adapter, each weight in its storage dtype."""
    adapter = config.adapter
    if adapter and not config.needs.dropout:
        adapter = adapter.model_copy(update={"dropout": 0.0})
    model = _meta_model(args, adapter)
    for weight in model.parameters():
        weight.data = weight.data.to(policy.storage(weight.requires_grad))
    if config.model.quantize:
        use_nf4(model)
    use_float8(model, policy.float8)
    return model


@dataclass(frozen=True)
class FrozenModel:
    """A second model, which only runs: a teacher, or the reference of a KL penalty."""

    args: ModelArgs
    quantized: bool
    adapter: AdapterConfig | None = field(default=None, hash=False)

    @classmethod
    def reference(cls, config: Config, args: ModelArgs) -> Self | None:
        """Describe a KL penalty's reference model, or give None if the run needs no second model for it.

        It needs none if there is no penalty, or if it trains an adapter, whose base is the reference.
        """
        return cls(args, quantized=False) if config.needs.reference and config.adapter is None else None

    def build(self, args: ModelArgs, policy: DtypePolicy) -> Llama:
        """Build the model on the meta device. `args` are its own, or smaller ones for a kernel's check."""
        model = _meta_model(args, self.adapter)
        cast_weights(model, policy.frozen)
        if self.quantized:
            use_nf4(model)
        use_float8(model, policy.float8)
        return model.eval().requires_grad_(False)


def keeps_starting_adapter(config: Config) -> bool:
    """Whether a KL penalty needs a copy of what trains, since turning the adapter off is not the start."""
    adapter = config.adapter
    if not (adapter and config.needs.reference):
        return False
    return bool(adapter.also_train or adapter.init_from or config.checkpoint.init_from)


def trainable_shapes(args: ModelArgs, adapter: AdapterConfig | None) -> dict[str, tuple[int, ...]]:
    """List the parameters that a run trains, with their shapes. Without an adapter that is all of them."""
    model = _meta_model(args, adapter)
    return {name: tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad}


def check_policy(policy: DtypePolicy, args: ModelArgs, device: torch.device) -> None:
    """Refuse a policy that the device or the model rules out."""
    refuse_unfit_policy(policy, args, DtypeSupport.of(device))


def _meta_model(args: ModelArgs, adapter: AdapterConfig | None) -> Llama:
    with torch.device("meta"):
        model = Llama(args)
        if adapter:
            add_adapter(model, adapter)
    return model


def initial_value(name: str, shape: Sequence[int], args: ModelArgs, seed: int) -> Tensor:
    """Draw a whole parameter in fp32, from the seed and its name alone, by transformers' and PEFT's rules."""
    value = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    if name.endswith(("lora_B", "bias")):
        return value.zero_()
    if name.endswith("norm.weight"):
        return value.fill_(0 if args.zero_centered_norm else 1)

    def fill(index: int, piece: Tensor) -> None:
        generator = torch.Generator().manual_seed(derive_seed(seed, name) + index)
        if name.endswith("lora_A"):
            piece.uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
        else:
            piece.normal_(0, args.init_std, generator=generator)

    pieces = value.view(-1).split(_VALUES_PER_GENERATOR)
    if len(pieces) == 1:  # not worth a thread pool for an adapter's many small tensors
        fill(0, *pieces)
        return value
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(len(pieces)), pieces))
    return value
