"""Low-rank adapters."""

from torch import nn

from torchft.config import AdapterConfig
from torchft.model.llama import Llama
from torchft.model.projection import Projection


def add_adapter(llama: Llama, config: AdapterConfig) -> None:
    """Freeze the model, give each target `lora_A` and `lora_B`, and unfreeze what `also_train` names."""
    llama.requires_grad_(False)
    for name, module in llama.named_modules():
        kind = "norm" if isinstance(module, nn.RMSNorm) else name.rpartition(".")[2]
        if kind in config.also_train:
            module.requires_grad_(True)
        elif isinstance(module, Projection) and kind in config.targets:
            bound = module.in_features**-0.5
            lora_A = module.weight.new_empty(config.rank, module.in_features)
            module.lora_A = nn.Parameter(nn.init.uniform_(lora_A, -bound, bound))
            module.lora_B = nn.Parameter(module.weight.new_zeros(module.out_features, config.rank))
            module.lora_scale = config.alpha / config.rank
            module.lora_dropout = config.dropout
            module.lora_name = name
