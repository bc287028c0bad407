"""Linear layers that share an input, and their LoRA adapters, as one autograd function.

To save memory, backward recomputes the shared input (a norm's or SwiGLU's output) and unpacks weights
again. Only that input's own inputs, the dropout masks and the adapters' low-rank activations are saved.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.kernels.matmul import accumulate, add, matmul, scaled_mm
from torchft.model import float8
from torchft.model.linear import Linear
from torchft.model.quantization import WeightFormat

TILE = 64  # GPU matmuls are fastest when the inner dimension is a multiple of this


class Input(ABC):
    """The layers' shared input: a function of two tensors, with a hand-written backward."""

    @abstractmethod
    def value(self) -> Tensor: ...

    @abstractmethod
    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, Tensor | None]:
        """The gradients of the two tensors. `grad` may be overwritten."""

    def project(self, A: Tensor) -> Tensor:
        """Compute `value() @ A.T`, for an adapter's [rank, width]."""
        return matmul(self.value(), A.T)

    def projection_gradient(self, grad: Tensor) -> Tensor:
        """Compute the gradient of `project`'s matrix, from that of its result: [tokens, rank]."""
        return matmul(grad.T, self.value())


class Identity(Input):
    def __init__(self, x: Tensor, _: None):
        self.x = x

    def value(self) -> Tensor:
        return self.x

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, None]:
        return grad, None


class RMSNorm(Input):
    def __init__(self, x: Tensor, weight: Tensor, eps: float):
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        self.scale = (length.square() / x.shape[-1] + eps).rsqrt()
        self.unit = x * self.scale
        self.x, self.weight = x, weight

    def value(self) -> Tensor:
        return (self.unit * self.weight).to(self.x.dtype)

    # A norm scales rows and columns. These two scale the thin matrices in its place, so that the normed input
    # need not be written out for them.
    def project(self, A: Tensor) -> Tensor:
        return (matmul(self.x, (A * self.weight).to(A.dtype).T) * self.scale).to(A.dtype)

    def projection_gradient(self, grad: Tensor) -> Tensor:
        return (matmul((grad * self.scale).to(grad.dtype).T, self.x) * self.weight).to(grad.dtype)

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, Tensor | None]:
        dtype, weight = grad.dtype, self.weight.float()
        along = grad * self.unit
        grad_weight = along.sum(0).to(self.weight.dtype) if second_needed else None
        radial = along.mul_(weight).mean(-1, keepdim=True)
        grad_x = grad.float().mul_(weight).addcmul_(self.unit, -radial).mul_(self.scale)
        return grad_x.to(dtype), grad_weight


class SwiGLU(Input):
    def __init__(self, gate: Tensor, up: Tensor):
        self.gate, self.up = gate, up
        self.activated = F.silu(gate)

    def value(self) -> Tensor:
        return self.activated * self.up

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, Tensor]:
        grad_up = self.activated.mul_(grad)
        return torch.ops.aten.silu_backward(grad.mul_(self.up), self.gate), grad_up


class GeGLU(Input):
    def __init__(self, gate: Tensor, up: Tensor):
        self.gate, self.up = gate, up
        self.activated = F.gelu(gate, approximate="tanh")

    def value(self) -> Tensor:
        return self.activated * self.up

    def backward(self, grad: Tensor, second_needed: bool) -> tuple[Tensor, Tensor]:
        grad_up = self.activated.mul_(grad)
        return torch.ops.aten.gelu_backward(grad.mul_(self.up), self.gate, approximate="tanh"), grad_up


GATES: dict[str, Callable[[Tensor, Tensor], Input]] = {"silu": SwiGLU, "gelu_tanh": GeGLU}


class Layer(NamedTuple):
    """A `Linear` as plain values, so that one graph serves all blocks, sharded or not."""

    weight: Tensor
    bias: Tensor | None
    lora_A: Any  # these two are tensors, or None without an adapter
    lora_B: Any
    mask: Tensor | None
    format: WeightFormat | None
    code_book: Tensor | None
    scale: float
    float8: bool
    gain: Tensor | None = None  # DoRA's, which autograd applies after the function

    @staticmethod
    def of(linear: Linear, rows: int, seed: int) -> "Layer":
        mask = linear.dropout_mask(rows, seed)
        code_book = None if linear.format is None else linear.format.code_book(linear.weight.device)
        tensors = linear.weight, linear.bias, linear.lora_A, linear.lora_B, mask, linear.format, code_book
        return Layer(*tensors, linear.adapter_scale(mask), linear.float8, linear.dora_gain())


_TENSORS = 5  # how many of a Layer's leading fields are inputs of the autograd function


def fused_linears(
    layers: Sequence[Layer],
    fold_lora: bool,
    make_input: Callable[..., Input],
    first: Tensor,
    second: Any = None,
) -> tuple[Tensor, ...]:
    """Each layer's output for `make_input(first, second)`.

    With `fold_lora`, a matmul with a large output computes base and LoRA together, as `[x, xA] @ [W; B]`.
    That copies the weight but saves passes over the output. It is faster once `x` has about as many rows
    (tokens) as columns.
    """
    inner = [p if p.gain is None else p._replace(bias=None) for p in layers]
    tensors = [tensor for layer in inner for tensor in layer[:_TENSORS]]
    settings = tuple(layer[_TENSORS:-1] for layer in layers)
    outputs = _FusedLinears.apply((make_input, settings, fold_lora), first, second, *tensors)
    return tuple([_with_gain(y, p) for y, p in zip(outputs, layers, strict=True)])


def _with_gain(y: Tensor, p: Layer) -> Tensor:
    if p.gain is None:
        return y
    return y * p.gain if p.bias is None else torch.addcmul(p.bias, y, p.gain)


def _layers(tensors: Sequence[Any], settings: Sequence[tuple]) -> list[Layer]:
    return [Layer(*tensors[i * _TENSORS : (i + 1) * _TENSORS], *rest) for i, rest in enumerate(settings)]


class _FusedLinears(torch.autograd.Function):
    """`hiddens[i]` is the low-rank activation of layer i's adapter: `scale * x @ A.T`."""

    @staticmethod
    def forward(ctx: Any, options: tuple, first: Tensor, second: Any, *tensors: Any) -> tuple[Tensor, ...]:
        make_input, settings, fold_lora = ctx.options = options
        x, layers = make_input(first, second).value(), _layers(tensors, settings)
        hiddens = _lora_hiddens(x, layers)
        ctx.save_for_backward(first, second, *tensors, *hiddens.values())
        outputs = _outputs(x, layers, hiddens, fold_lora)
        outputs = [y if p.bias is None else add(y, p.bias) for y, p in zip(outputs, layers, strict=True)]
        return tuple([as_function_output(y) for y in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        make_input, settings, fold_lora = ctx.options
        first, second, *saved = ctx.saved_tensors
        _, first_needed, second_needed, *needed = ctx.needs_input_grad
        source, layers = make_input(first, second), _layers(saved, settings)
        x, hiddens = source.value(), dict(zip(_adapted(layers), saved[len(needed) :], strict=True))

        grad_hiddens = {i: matmul(grads[i], layers[i].lora_B) * layers[i].scale for i in hiddens}
        grad_As = _lora_A_gradients(x, layers, grad_hiddens)
        results: list[Tensor | None] = []
        for i, grad in enumerate(grads):
            grad_weight = matmul(grad.T, x) if needed[i * _TENSORS] else None
            grad_bias = grad.sum(0) if needed[i * _TENSORS + 1] else None
            grad_B = matmul(grad.T, hiddens[i]) if i in hiddens else None
            results += [grad_weight, grad_bias, grad_As.get(i), grad_B, None]
        if not (first_needed or second_needed):
            return None, None, None, *results
        grad_x = _input_gradient(grads, layers, grad_hiddens, x.shape[1], fold_lora)
        return None, *source.backward(grad_x, second_needed), *results


def as_function_output(y: Tensor) -> Tensor:
    """Make a tensor safe to return from an autograd function that is being compiled.

    torch 2.11 loses the gradient of an output that came from an operator that returned its input, as `add_`
    and a no-op `to` do. The copy is compiled away.
    """
    return y.clone() if torch.compiler.is_compiling() else y


def _adapted(layers: Sequence[Layer]) -> list[int]:
    return [i for i, p in enumerate(layers) if p.lora_A is not None]


def _stacks(layers: Sequence[Layer]) -> list[list[int]]:
    """Groups of adapters whose A matrices can be stacked into one matmul. Dropout masks prevent that."""
    adapted = _adapted(layers)
    if any(p.mask is not None for p in layers):
        return [[i] for i in adapted]
    return [adapted] if adapted else []


def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """This is `torch.cat`, which does not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _drop(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def _lora_hiddens(x: Tensor, layers: Sequence[Layer]) -> dict[int, Tensor]:
    hiddens = {}
    for stack in _stacks(layers):
        As = [layers[i].lora_A for i in stack]
        parts = matmul(_drop(x, layers[stack[0]].mask), cat(As, 0).T).split([len(A) for A in As], 1)
        for i, part in zip(stack, parts, strict=True):
            hiddens[i] = part * layers[i].scale
    return hiddens


def _lora_A_gradients(
    x: Tensor, layers: Sequence[Layer], grad_hiddens: dict[int, Tensor]
) -> dict[int, Tensor]:
    grad_As = {}
    for stack in _stacks(layers):
        hiddens = [grad_hiddens[i] for i in stack]
        parts = matmul(cat(hiddens, 1).T, _drop(x, layers[stack[0]].mask)).split(
            [hidden.shape[1] for hidden in hiddens]
        )
        for i, part in zip(stack, parts, strict=True):
            grad_As[i] = part
    return grad_As


def _outputs(x: Tensor, layers: Sequence[Layer], hiddens: dict[int, Tensor], fold_lora: bool) -> list[Tensor]:
    columns, outputs = x.shape[1], []
    if fold_lora and _can_fold(layers, columns, sum([len(p.weight) for p in layers])):
        starts = [0, *itertools.accumulate([hidden.shape[1] for hidden in hiddens.values()])]
        extra = starts[-1] + -starts[-1] % TILE
        wide = torch.cat([x, F.pad(cat(list(hiddens.values()), 1), (0, extra - starts[-1]))], 1)
        for i, p in enumerate(layers):
            B = F.pad(p.lora_B, (starts[i], extra - starts[i + 1]))
            outputs.append(wide @ torch.cat([_dense(p, columns, x.dtype), B], 1).T)
        return outputs

    x_float8 = float8.quantize(x) if any(p.float8 for p in layers) else None
    for i, p in enumerate(layers):
        weight = _dense(p, columns, x.dtype)
        if i in hiddens and _merges(x, p):
            outputs.append(matmul(x, _merged(weight, p).T))
        else:
            y = float8.matmul(x_float8, weight.T, scaled_mm) if x_float8 and p.float8 else matmul(x, weight.T)
            outputs.append(accumulate(hiddens[i], p.lora_B.T, y) if i in hiddens else y)
        del weight  # before the next is unpacked
    return outputs


def _input_gradient(
    grads: Sequence[Tensor],
    layers: Sequence[Layer],
    grad_hiddens: dict[int, Tensor],
    columns: int,
    fold_lora: bool,
) -> Tensor:
    grad, p = grads[0], layers[0]
    if fold_lora and len(layers) == 1 and p.mask is None and _can_fold(layers, grad.shape[1], columns):
        extra = -len(p.lora_A) % TILE
        wide = torch.cat([grad, F.pad(grad_hiddens[0], (0, extra))], 1)
        return wide @ torch.cat([_dense(p, columns, grad.dtype), F.pad(p.lora_A, (0, 0, 0, extra))])

    total: Any = None
    unmerged = []
    for i, (grad, p) in enumerate(zip(grads, layers, strict=True)):
        weight = _dense(p, columns, grad.dtype)
        if i in grad_hiddens and _merges(grad, p):
            weight = _merged(weight, p)
        elif i in grad_hiddens:
            unmerged.append(i)
        if p.float8:
            total = add(total, float8.matmul(float8.quantize(grad), weight, scaled_mm))
        else:
            total = matmul(grad, weight, total)
        del weight  # before the next is unpacked
    for stack in _stacks(layers):
        if stack := [i for i in stack if i in unmerged]:
            hidden, A = cat([grad_hiddens[i] for i in stack], 1), cat([layers[i].lora_A for i in stack], 0)
            mask = layers[stack[0]].mask
            total = accumulate(hidden, A, total) if mask is None else add(total, matmul(hidden, A) * mask)
    return total


def _can_fold(layers: Sequence[Layer], inner: int, result_columns: int) -> bool:
    """Widening also copies the input, so that must be much smaller than the output. LoRA is never float8."""
    return result_columns >= 2 * inner and all(p.lora_A is not None and not p.float8 for p in layers)


def _merges(left: Tensor, p: Layer) -> bool:
    """Whether to merge the adapter into the weight first: on a CPU, if the weight is the smaller tensor.

    Not in 16 bits, where a small update would be lost in the weight's rounding.
    """
    if torch.compiler.is_compiling() or p.mask is not None or p.float8:
        return False
    return left.is_cpu and left.dtype == torch.float32 and len(left) > 1.5 * left.shape[1]


def _merged(weight: Tensor, p: Layer) -> Tensor:
    return torch.addmm(weight, p.lora_B, p.lora_A, alpha=p.scale)


def _dense(p: Layer, columns: int, dtype: torch.dtype) -> Tensor:
    return dense_weight(p.weight, p.format, p.code_book, columns, dtype)


def dense_weight(
    weight: Tensor,
    weight_format: WeightFormat | None,
    code_book: Tensor | None,
    columns: int,
    dtype: torch.dtype,
) -> Tensor:
    """Give a layer's weight as [outputs, columns]. A packed one is unpacked to `dtype`."""
    if weight_format is None:
        return weight
    if torch.compiler.is_compiling():
        return weight_format.unpack_compiled(weight, code_book, columns, dtype)
    return weight_format.unpack(weight, columns, dtype)
