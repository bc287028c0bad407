"""What a projection reads, with the derivative written out.

These are cheap to compute and large to keep, so the fused projection keeps only their two sources and
makes them again in backward. The plain versions are nn.RMSNorm and `F.silu(gate) * up`.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Input(Protocol):
    def value(self) -> Tensor: ...

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, Tensor | None]:
        """The gradients of the two sources. `grad` may be overwritten."""


class Unchanged:
    def __init__(self, x: Tensor, _: None):
        self.x = x

    def value(self) -> Tensor:
        return self.x

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, None]:
        return grad, None


class Normed:
    """RMS normalization, with fp32 statistics."""

    def __init__(self, x: Tensor, weight: Tensor, eps: float):
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        self.scale = (length.square() / x.shape[-1] + eps).rsqrt()
        self.unit = x * self.scale
        self.weight = weight

    def value(self) -> Tensor:
        return (self.unit * self.weight).to(self.weight.dtype)

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, Tensor | None]:
        dtype, weight = grad.dtype, self.weight.float()
        along = grad * self.unit
        grad_weight = along.sum(0).to(dtype) if second_needed else None
        radial = along.mul_(weight).mean(-1, keepdim=True)
        grad_x = grad.float().mul_(weight).addcmul_(self.unit, -radial).mul_(self.scale)
        return grad_x.to(dtype), grad_weight


class Gated:
    """SwiGLU."""

    def __init__(self, gate: Tensor, up: Tensor):
        self.gate, self.up = gate, up
        self.opening = F.silu(gate)

    def value(self) -> Tensor:
        return self.opening * self.up

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, Tensor]:
        grad_up = self.opening.mul_(grad)
        return torch.ops.aten.silu_backward(grad.mul_(self.up), self.gate), grad_up
