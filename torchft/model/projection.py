"""A linear layer that may have an adapter and 4-bit weights: the plain form, and the fused one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchft.model.inputs import Input
from torchft.model.nf4 import unpack
from torchft.model.products import adapted_product, product
from torchft.seeds import derive_seed


class Projection(nn.Linear):
    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None

    def __init__(self, in_features: int, out_features: int, bias: bool = False):
        super().__init__(in_features, out_features, bias)
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)
        self.lora_scale = 0.0
        self.lora_dropout = 0.0
        self.lora_name = ""
        self.quantized = False

    def dropout_mask(self, rows: int, seed: int) -> Tensor | None:
        """Which of the adapter's inputs stay. It depends on the seed and this projection's name alone."""
        if not (self.lora_dropout and self.training and torch.is_grad_enabled()):
            return None
        mask = torch.empty(rows, self.in_features, dtype=torch.bool, device=self.weight.device)
        generator = torch.Generator(mask.device).manual_seed(derive_seed(seed, self.lora_name))
        return mask.bernoulli_(1 - self.lora_dropout, generator=generator)

    def adapter_scale(self, mask: Tensor | None) -> float:
        return self.lora_scale if mask is None else self.lora_scale / (1 - self.lora_dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The plain form of `project`."""
        y = F.linear(x, _dense(self.weight, self.quantized, self.in_features, x.dtype), self.bias)
        if self.lora_A is None or self.lora_B is None:
            return y
        return y + self.adapter_scale(mask) * F.linear(F.linear(_drop(x, mask), self.lora_A), self.lora_B)


def _dense(weight: Tensor, quantized: bool, in_features: int, dtype: torch.dtype) -> Tensor:
    return unpack(weight, in_features, dtype) if quantized else weight


def _drop(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def project(
    projections: Sequence[Projection],
    masks: Sequence[Tensor | None],
    make_input: Callable[..., Input],
    first: Tensor,
    second: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Each projection of `make_input(first, second)`, as one autograd function.

    It keeps the two sources, the masks and each adapter's few hidden values. It never keeps the input
    itself or an unpacked weight, and it sums the input's gradient as the products are made.
    """
    tensors: list[Tensor | None] = []
    settings = []
    for projection, mask in zip(projections, masks, strict=True):
        tensors += [projection.weight, projection.bias, projection.lora_A, projection.lora_B, mask]
        settings.append((projection.in_features, projection.quantized, projection.adapter_scale(mask)))
    return _Project.apply(make_input, tuple(settings), first, second, *tensors)


class _Operands(NamedTuple):
    """One projection as the autograd function sees it: the parameters themselves, which FSDP may refill."""

    weight: Tensor
    bias: Tensor | None
    lora_A: Tensor | None
    lora_B: Tensor | None
    mask: Tensor | None
    in_features: int
    quantized: bool
    scale: float


_TENSORS = 5  # of _Operands


def _operands(tensors: Sequence[Any], settings: Sequence[tuple]) -> list[_Operands]:
    return [_Operands(*tensors[i * _TENSORS : (i + 1) * _TENSORS], *rest) for i, rest in enumerate(settings)]


def _forward(p: _Operands, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The output, and the adapter's hidden values."""
    weight, low = _dense(p.weight, p.quantized, p.in_features, x.dtype), None
    if p.lora_A is None or p.lora_B is None:
        y = product(x, weight.T)
    else:
        low = product(_drop(x, p.mask), p.lora_A.T).mul_(p.scale)
        if p.mask is None:
            y = adapted_product(x, weight.T, low, p.lora_A.T, p.lora_B.T, p.scale)
        else:
            y = product(x, weight.T).addmm_(low, p.lora_B.T)
    return y if p.bias is None else y.add_(p.bias), low


def _input_gradient(p: _Operands, grad: Tensor, grad_low: Tensor | None, onto: Tensor | None) -> Tensor:
    weight = _dense(p.weight, p.quantized, p.in_features, grad.dtype)
    if grad_low is None or p.lora_A is None or p.lora_B is None:
        return product(grad, weight, onto)
    if p.mask is None:
        return adapted_product(grad, weight, grad_low, p.lora_B, p.lora_A, p.scale, onto)
    return product(grad, weight, onto).addcmul_(grad_low @ p.lora_A, p.mask)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, make_input: Callable[..., Input], settings: tuple, first: Tensor, second: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        x = make_input(first, second).value()
        outputs, lows = zip(*[_forward(p, x) for p in _operands(tensors, settings)], strict=True)
        ctx.make_input, ctx.settings = make_input, settings
        ctx.save_for_backward(first, second, *lows, *tensors)
        if torch.compiler.is_compiling():
            # torch 2.11 loses the gradient of an output that was updated in place. The copy is compiled away.
            return tuple(y.clone() for y in outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first, second, *saved = ctx.saved_tensors
        lows, tensors = saved[: len(grads)], saved[len(grads) :]
        _, _, first_needed, second_needed, *needed = ctx.needs_input_grad
        source = ctx.make_input(first, second)
        x, grad_x = source.value(), None
        results: list[Tensor | None] = []
        for i, p in enumerate(_operands(tensors, ctx.settings)):
            grad, grad_low, grad_A, grad_B = grads[i], None, None, None
            if p.lora_B is not None:
                grad_low = product(grad, p.lora_B).mul_(p.scale)
                grad_A, grad_B = product(grad_low.T, _drop(x, p.mask)), product(grad.T, lows[i])
            if first_needed or second_needed:
                grad_x = _input_gradient(p, grad, grad_low, onto=grad_x)
            grad_weight = product(grad.T, x) if needed[i * _TENSORS] else None
            grad_bias = grad.sum(0) if needed[i * _TENSORS + 1] else None
            results += [grad_weight, grad_bias, grad_A, grad_B, None]
        grad_sources = (None, None) if grad_x is None else source.backward(grad_x, second_needed)
        return None, None, *grad_sources, *results
