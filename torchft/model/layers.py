"""The norms and activations that families choose between."""

import torch.nn.functional as F
from torch import Tensor, nn

from torchft.model.args import ModelArgs


class ZeroCenteredRMSNorm(nn.RMSNorm):
    """Gemma's RMSNorm, which multiplies by `1 + weight`.

    The sum is taken in fp32, where a small weight is not rounded away.
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


def make_norm(args: ModelArgs, width: int, present: bool = True) -> nn.Module:
    """Make the model's kind of RMSNorm over `width` features, or an identity where the family has none."""
    if not present:
        return nn.Identity()
    if args.zero_centered_norm:
        return ZeroCenteredRMSNorm(width, args.norm_eps)
    return nn.RMSNorm(width, args.norm_eps)


def activate(gate: Tensor, activation: str) -> Tensor:
    """Apply the activation that `ModelArgs.activation` names to the output of an MLP's gate projection."""
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
