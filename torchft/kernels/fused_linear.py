"""Linear layers that share an input, and their LoRA adapters, as one autograd function.

Each layer has a weight W [outputs, inputs], and perhaps a bias b and an adapter: A [rank, inputs],
B [outputs, rank], a scale s and a dropout mask m [tokens, inputs]. For the shared input x [tokens, inputs]:

    forward     h = s * (x * m) @ A.T                             [tokens, rank]
                y = x @ W.T + h @ B.T + b                         [tokens, outputs]

    backward    u = s * grad_y @ B                                [tokens, rank]
                grad_W = grad_y.T @ x         grad_b = the sum of grad_y's rows
                grad_B = grad_y.T @ h         grad_A = u.T @ (x * m)
                grad_x = the sum over the layers of grad_y @ W + (u @ A) * m

The code calls h `hidden`, and u `grad_hidden`. The adapter enters `y` and `grad_x` in whichever of three
equal ways is the fastest:

    apart       as above, by thin matmuls of its own
    folded      into the base's matmul, as [x, h] @ [W | B].T. See `_can_fold`
    merged      into the weight, as x @ (W + s * B @ A).T. See `_should_merge`

To save memory, backward computes x again (it is a norm's or a gate's output) and unpacks packed weights
again. Only the two tensors that x is made from, the masks and each h are saved.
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
from torchft.model.adapter_call import AdapterCall
from torchft.model.linear import Linear
from torchft.model.quantization import WeightFormat

TILE = 64  # GPU matmuls are fastest when the inner dimension is a multiple of this


class Input(ABC):
    """The layers' shared input, `x = f(source) * factor`, with a hand-written backward.

    A subclass is constructed from `source`, [tokens, inputs], and `factor`. For a norm those are its input
    and its weight, and for a gated MLP the outputs of the gate and of the up projection.
    """

    @abstractmethod
    def value(self) -> Tensor:
        """Compute x, [tokens, inputs]."""

    @abstractmethod
    def backward(self, grad: Tensor, factor_needs_grad: bool) -> tuple[Tensor, Tensor | None]:
        """Compute the gradients of `source` and `factor` from that of x. `grad` may be overwritten."""

    def project(self, lora_A: Tensor) -> Tensor:
        """Compute `x @ A.T`, [tokens, rank], for an adapter's A, [rank, inputs]."""
        return matmul(self.value(), lora_A.T)

    def projection_gradient(self, grad: Tensor) -> Tensor:
        """Compute the gradient of `project`'s matrix, `grad.T @ x`, from that of its result."""
        return matmul(grad.T, self.value())


class Identity(Input):
    """The input is the source itself, and there is no factor."""

    def __init__(self, x: Tensor, no_factor: None):
        self.x = x

    def value(self) -> Tensor:
        return self.x

    def backward(self, grad: Tensor, factor_needs_grad: bool) -> tuple[Tensor, None]:
        return grad, None


class RMSNorm(Input):
    """The input is `unit * weight`, where `unit = x * scale` and `scale = 1 / sqrt(mean(x^2) + eps)`."""

    def __init__(self, x: Tensor, weight: Tensor, eps: float):
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        self.scale = (length.square() / x.shape[-1] + eps).rsqrt()  # fp32, [tokens, 1]
        self.unit = x * self.scale  # fp32, [tokens, inputs]
        self.x = x
        self.weight = weight  # [inputs]

    def value(self) -> Tensor:
        return (self.unit * self.weight).to(self.x.dtype)

    # A norm scales rows and columns. These two scale the thin matrices in its place, so that the normed input
    # need not be written out for them.
    def project(self, lora_A: Tensor) -> Tensor:
        return (matmul(self.x, (lora_A * self.weight).to(lora_A.dtype).T) * self.scale).to(lora_A.dtype)

    def projection_gradient(self, grad: Tensor) -> Tensor:
        return (matmul((grad * self.scale).to(grad.dtype).T, self.x) * self.weight).to(grad.dtype)

    def backward(self, grad: Tensor, factor_needs_grad: bool) -> tuple[Tensor, Tensor | None]:
        """Compute the gradients of `x` and of the norm's weight, in fp32.

        grad_x = scale * (grad * weight - unit * radial), where radial = mean(grad * weight * unit) in a row
        grad_weight = the sum of the rows of grad * unit
        """
        dtype = grad.dtype
        weight = self.weight.float()
        grad_times_unit = grad * self.unit
        grad_weight = grad_times_unit.sum(0).to(self.weight.dtype) if factor_needs_grad else None
        radial = grad_times_unit.mul_(weight).mean(-1, keepdim=True)  # [tokens, 1]
        grad_x = grad.float().mul_(weight).addcmul_(self.unit, -radial).mul_(self.scale)
        return grad_x.to(dtype), grad_weight


class SwiGLU(Input):
    """The input is `silu(gate) * up`."""

    def __init__(self, gate: Tensor, up: Tensor):
        self.gate = gate
        self.up = up
        self.activated = F.silu(gate)

    def value(self) -> Tensor:
        return self.activated * self.up

    def backward(self, grad: Tensor, factor_needs_grad: bool) -> tuple[Tensor, Tensor]:
        """Compute `grad_gate = grad * up * silu'(gate)` and `grad_up = grad * silu(gate)`, in place."""
        grad_up = self.activated.mul_(grad)
        return torch.ops.aten.silu_backward(grad.mul_(self.up), self.gate), grad_up


class GeGLU(Input):
    """The input is `gelu(gate) * up`, with GELU's tanh approximation."""

    def __init__(self, gate: Tensor, up: Tensor):
        self.gate = gate
        self.up = up
        self.activated = F.gelu(gate, approximate="tanh")

    def value(self) -> Tensor:
        return self.activated * self.up

    def backward(self, grad: Tensor, factor_needs_grad: bool) -> tuple[Tensor, Tensor]:
        """Compute `grad_gate = grad * up * gelu'(gate)` and `grad_up = grad * gelu(gate)`, in place."""
        grad_up = self.activated.mul_(grad)
        return torch.ops.aten.gelu_backward(grad.mul_(self.up), self.gate, approximate="tanh"), grad_up


# By `ModelArgs.activation`.
GATES: dict[str, Callable[[Tensor, Tensor], Input]] = {"silu": SwiGLU, "gelu_tanh": GeGLU}


class Layer(NamedTuple):
    """A `Linear` as plain values, so that one compiled graph serves all blocks, sharded or not."""

    weight: Tensor  # [outputs, inputs], or packed in `format`
    bias: Tensor | None
    lora_A: Any  # these two are tensors, or None without an adapter
    lora_B: Any
    mask: Tensor | None  # the adapter's dropout: [tokens, inputs], True where an input is kept
    scale: float  # the adapter's, which also makes up for the dropout
    format: WeightFormat | None
    code_book: Tensor | None  # the format's
    float8: bool  # whether the base's matmuls are in float8
    gain: Tensor | None  # DoRA's factor for each output, which autograd applies after the function

    @staticmethod
    def of(linear: Linear, tokens: int, adapter: AdapterCall) -> "Layer":
        """Read a module's values for one call, with a dropout mask for this many tokens."""
        mask = linear.dropout_mask(tokens, adapter)
        return Layer(
            weight=linear.weight,
            bias=linear.bias,
            lora_A=linear.lora_A,
            lora_B=linear.lora_B,
            mask=mask,
            scale=linear.adapter_scale(adapter, mask),
            format=linear.format,
            code_book=None if linear.format is None else linear.format.code_book(linear.weight.device),
            float8=linear.float8,
            gain=linear.dora_gain(adapter),
        )


class LayerInputs(NamedTuple):
    """One value for each of a `Layer`'s tensors that an autograd function takes as an argument.

    The values are the tensors themselves, or whether each needs a gradient, or the gradients.
    """

    weight: Any = None
    bias: Any = None
    lora_A: Any = None
    lora_B: Any = None
    mask: Any = None


_INPUTS_PER_LAYER = len(LayerInputs._fields)


def take_apart(layers: Sequence[Layer]) -> tuple[list[Layer], list[Tensor | None]]:
    """Split layers into their settings and a flat list of their tensors. `put_together` is the reverse.

    An autograd function differentiates only the tensors that are its direct arguments. The settings are the
    same layers with None in place of those.
    """
    settings = [_with_inputs(layer, LayerInputs()) for layer in layers]
    inputs = [LayerInputs(each.weight, each.bias, each.lora_A, each.lora_B, each.mask) for each in layers]
    return settings, [tensor for of_layer in inputs for tensor in of_layer]


def put_together(settings: Sequence[Layer], tensors: Sequence[Any]) -> list[Layer]:
    """Rebuild the layers that `take_apart` split."""
    return [_with_inputs(layer, inputs) for layer, inputs in zip(settings, by_layer(tensors), strict=True)]


def by_layer(values: Sequence[Any]) -> list[LayerInputs]:
    """Group a flat list, in the order of `take_apart`'s tensors, into each layer's values."""
    starts = range(0, len(values), _INPUTS_PER_LAYER)
    return [LayerInputs(*values[start : start + _INPUTS_PER_LAYER]) for start in starts]


def _with_inputs(layer: Layer, inputs: LayerInputs) -> Layer:
    return layer._replace(
        weight=inputs.weight, bias=inputs.bias, lora_A=inputs.lora_A, lora_B=inputs.lora_B, mask=inputs.mask
    )


def fused_linears(
    layers: Sequence[Layer],
    fold_lora: bool,
    make_input: Callable[..., Input],
    source: Tensor,
    factor: Any = None,
) -> tuple[Tensor, ...]:
    """Compute each layer's output, [tokens, outputs], for the input `make_input(source, factor)`.

    With `fold_lora`, a matmul with a large output computes base and LoRA together, as `[x, h] @ [W | B].T`.
    That copies the weight but saves passes over the output. It is faster once `x` has about as many rows
    (tokens) as columns.
    """
    # DoRA's gain must not scale the bias, so both are applied after the function.
    inner = [layer if layer.gain is None else layer._replace(bias=None, gain=None) for layer in layers]
    settings, tensors = take_apart(inner)
    outputs = _FusedLinears.apply(_Options(make_input, settings, fold_lora), source, factor, *tensors)
    return tuple([_with_gain(y, layer) for y, layer in zip(outputs, layers, strict=True)])


def _with_gain(y: Tensor, layer: Layer) -> Tensor:
    """Finish a DoRA layer's output as `y * gain + bias`. Any other layer's is complete already."""
    if layer.gain is None:
        return y
    return y * layer.gain if layer.bias is None else torch.addcmul(layer.bias, y, layer.gain)


class _Options(NamedTuple):
    """The arguments of `_FusedLinears` that have no gradient."""

    make_input: Callable[..., Input]
    settings: list[Layer]  # from `take_apart`
    fold_lora: bool


class _FusedLinears(torch.autograd.Function):
    """This autograd node computes the formulas at the top of this file.

    Dicts of adapters' values are keyed by the layer's index.
    """

    @staticmethod
    def forward(
        ctx: Any, options: _Options, source: Tensor, factor: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        """Apply each layer to the shared input, [tokens, inputs]. Each result is [tokens, outputs]."""
        x = options.make_input(source, factor).value()
        layers = put_together(options.settings, tensors)
        hiddens = _lora_hiddens(x, layers)
        ctx.options = options
        ctx.save_for_backward(source, factor, *tensors, *hiddens.values())
        outputs = []
        for y, layer in zip(_outputs(x, layers, hiddens, options.fold_lora), layers, strict=True):
            outputs.append(as_function_output(y if layer.bias is None else add(y, layer.bias)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `forward`'s arguments. The shared input is computed again, not saved."""
        options: _Options = ctx.options
        source, factor, *saved = ctx.saved_tensors
        _, source_needs_grad, factor_needs_grad, *tensor_needs_grad = ctx.needs_input_grad
        tensor_count = len(tensor_needs_grad)
        layers = put_together(options.settings, saved[:tensor_count])
        hiddens = dict(zip(_adapted(layers), saved[tensor_count:], strict=True))
        shared_input = options.make_input(source, factor)
        x = shared_input.value()

        grad_hiddens = {i: matmul(grads[i], layers[i].lora_B) * layers[i].scale for i in hiddens}
        grad_As = _lora_A_gradients(x, layers, grad_hiddens)
        tensor_grads: list[Tensor | None] = []
        for i, (grad, needs_grad) in enumerate(zip(grads, by_layer(tensor_needs_grad), strict=True)):
            layer_grads = LayerInputs(
                weight=matmul(grad.T, x) if needs_grad.weight else None,
                bias=grad.sum(0) if needs_grad.bias else None,
                lora_A=grad_As.get(i),
                lora_B=matmul(grad.T, hiddens[i]) if i in hiddens else None,
            )
            tensor_grads += list(layer_grads)
        if not (source_needs_grad or factor_needs_grad):
            return None, None, None, *tensor_grads
        grad_x = _input_gradient(grads, layers, grad_hiddens, x.shape[1], options.fold_lora)
        grad_source, grad_factor = shared_input.backward(grad_x, factor_needs_grad)
        return None, grad_source, grad_factor, *tensor_grads


def as_function_output(y: Tensor) -> Tensor:
    """Make a tensor safe to return from an autograd function that is being compiled.

    torch 2.11 loses the gradient of an output that came from an operator that returned its input, as `add_`
    and a no-op `to` do. The copy is compiled away.
    """
    return y.clone() if torch.compiler.is_compiling() else y


def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenate tensors as `torch.cat` does, but return a single one without copying it."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _adapted(layers: Sequence[Layer]) -> list[int]:
    """List the indices of the layers that have an adapter."""
    return [i for i, layer in enumerate(layers) if layer.lora_A is not None]


def _stacks(layers: Sequence[Layer]) -> list[list[int]]:
    """Group the adapted layers' indices, such that each group's A matrices can be stacked into one matmul.

    That is all of them together, unless there is dropout: each adapter then sees an input of its own.
    """
    adapted = _adapted(layers)
    if any(layer.mask is not None for layer in layers):
        return [[i] for i in adapted]
    return [adapted] if adapted else []


def _drop(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def _lora_hiddens(x: Tensor, layers: Sequence[Layer]) -> dict[int, Tensor]:
    """Compute `h = s * (x * m) @ A.T`, [tokens, rank], for each adapted layer, by its index.

    `s` is the LoRA scale and `m` the dropout mask. The A matrices of a stack see the same input, so they
    share one matmul.
    """
    hiddens = {}
    for stack in _stacks(layers):
        As = [layers[i].lora_A for i in stack]
        side_by_side = matmul(_drop(x, layers[stack[0]].mask), cat(As, 0).T)  # [tokens, sum of the ranks]
        for i, part in zip(stack, side_by_side.split([len(A) for A in As], 1), strict=True):
            hiddens[i] = part * layers[i].scale
    return hiddens


def _lora_A_gradients(
    x: Tensor, layers: Sequence[Layer], grad_hiddens: dict[int, Tensor]
) -> dict[int, Tensor]:
    """Compute `grad_A = grad_hidden.T @ (x * m)`, [rank, inputs], for each adapted layer, by its index.

    `grad_hidden` is `scale * grad_y @ B`, and `m` the dropout mask. The adapters of a stack see the same
    input, so they share one matmul.
    """
    grad_As = {}
    for stack in _stacks(layers):
        grads = [grad_hiddens[i] for i in stack]
        stacked = matmul(cat(grads, 1).T, _drop(x, layers[stack[0]].mask))  # [sum of the ranks, inputs]
        for i, part in zip(stack, stacked.split([grad.shape[1] for grad in grads]), strict=True):
            grad_As[i] = part
    return grad_As


def _outputs(x: Tensor, layers: Sequence[Layer], hiddens: dict[int, Tensor], fold_lora: bool) -> list[Tensor]:
    """Compute each layer's output without its bias, `x @ W.T + h @ B.T`, in the fastest of the three ways.

    `hiddens` has each LoRA adapter's `h = scale * x @ A.T`, by its layer's index. The adapter is folded into
    the base's matmul as more columns, or merged into the weight, or added by a matmul of its own.
    """
    columns = x.shape[1]
    if fold_lora and _can_fold(layers, columns, sum([len(layer.weight) for layer in layers])):
        return _folded_outputs(x, layers, list(hiddens.values()))

    x_float8 = float8.quantize(x) if any(layer.float8 for layer in layers) else None
    outputs = []
    for i, layer in enumerate(layers):
        weight = _dense(layer, columns, x.dtype)
        if i in hiddens and _should_merge(x, layer):
            y = matmul(x, _merged(weight, layer).T)
        else:
            if x_float8 is not None and layer.float8:
                y = float8.matmul(x_float8, weight.T, scaled_mm)
            else:
                y = matmul(x, weight.T)
            if i in hiddens:
                y = accumulate(hiddens[i], layer.lora_B.T, y)
        outputs.append(y)
        del weight  # before the next is unpacked
    return outputs


def _folded_outputs(x: Tensor, layers: Sequence[Layer], hiddens: list[Tensor]) -> list[Tensor]:
    """Compute each layer's output, with its adapter, in one matmul: `[x, h] @ [W | B].T`.

    The input is widened once, by all the layers' h. Each B is padded with zeros, to meet only its own. `h` is
    a LoRA adapter's `scale * x @ A.T`, from `hiddens`. The added width is rounded up to `TILE`, at whose
    multiples a GPU's matmuls are fastest.
    """
    starts = [0, *itertools.accumulate([hidden.shape[1] for hidden in hiddens])]
    ranks = starts[-1]
    margin = ranks + -ranks % TILE
    wide_x = torch.cat([x, F.pad(cat(hiddens, 1), (0, margin - ranks))], 1)  # [tokens, inputs + margin]
    outputs = []
    for i, layer in enumerate(layers):
        padded_B = F.pad(layer.lora_B, (starts[i], margin - starts[i + 1]))  # [outputs, margin]
        outputs.append(wide_x @ torch.cat([_dense(layer, x.shape[1], x.dtype), padded_B], 1).T)
    return outputs


def _input_gradient(
    grads: Sequence[Tensor],
    layers: Sequence[Layer],
    grad_hiddens: dict[int, Tensor],
    columns: int,
    fold_lora: bool,
) -> Tensor:
    """Compute `grad_x`, [tokens, columns]: the sum over the layers of `grad @ W + (grad_hidden @ A) * m`.

    `grad_hiddens` has each LoRA adapter's `scale * grad @ B`, by its layer's index, and `m` is its dropout
    mask. An adapter is folded into the base's matmul as more columns, or merged into the weight, or added
    apart, whichever is fastest.
    """
    is_one_plain_layer = len(layers) == 1 and layers[0].mask is None
    if fold_lora and is_one_plain_layer and _can_fold(layers, grads[0].shape[1], columns):
        return _folded_input_gradient(grads[0], layers[0], grad_hiddens[0], columns)

    total: Any = None
    apart = []  # the adapters that are not merged into their weights
    for i, (grad, layer) in enumerate(zip(grads, layers, strict=True)):
        weight = _dense(layer, columns, grad.dtype)
        if i in grad_hiddens and _should_merge(grad, layer):
            weight = _merged(weight, layer)
        elif i in grad_hiddens:
            apart.append(i)
        if layer.float8:
            total = add(total, float8.matmul(float8.quantize(grad), weight, scaled_mm))
        else:
            total = matmul(grad, weight, total)
        del weight  # before the next is unpacked

    for whole_stack in _stacks(layers):
        stack = [i for i in whole_stack if i in apart]
        if not stack:
            continue
        grad_hidden = cat([grad_hiddens[i] for i in stack], 1)  # [tokens, sum of the ranks]
        stacked_A = cat([layers[i].lora_A for i in stack], 0)  # [sum of the ranks, columns]
        mask = layers[stack[0]].mask
        if mask is None:
            total = accumulate(grad_hidden, stacked_A, total)
        else:
            total = add(total, matmul(grad_hidden, stacked_A) * mask)
    return total


def _folded_input_gradient(grad: Tensor, layer: Layer, grad_hidden: Tensor, columns: int) -> Tensor:
    """Compute `grad_x` for a single layer and its adapter in one matmul: `[grad, grad_hidden] @ [W ; A]`.

    `grad_hidden` is the LoRA adapter's `scale * grad @ B`. The rank is padded to a multiple of `TILE`, at
    which a GPU's matmuls are fastest.
    """
    padding = -len(layer.lora_A) % TILE
    wide_grad = torch.cat([grad, F.pad(grad_hidden, (0, padding))], 1)
    return wide_grad @ torch.cat(
        [_dense(layer, columns, grad.dtype), F.pad(layer.lora_A, (0, 0, 0, padding))]
    )


def _can_fold(layers: Sequence[Layer], inner_width: int, result_width: int) -> bool:
    """Tell whether it pays to fold LoRA into the base's matmul, as `[x, h] @ [W | B].T` with `h = x @ A.T`.

    One matmul then does the work of two, but its left operand, [tokens, inner_width], is copied to append
    `h`. So that must be much smaller than the result, [tokens, result_width]. Every layer needs an adapter,
    and none may be in float8, which an adapter is never rounded to.
    """
    all_foldable = all(layer.lora_A is not None and not layer.float8 for layer in layers)
    return result_width >= 2 * inner_width and all_foldable


def _should_merge(left: Tensor, layer: Layer) -> bool:
    """Tell whether to merge a layer's adapter into its weight, before `left` is multiplied by that.

    It pays on a CPU, where the weight is smaller than the result. It is not done in 16 bits, in which a small
    update would be lost in the weight's rounding.
    """
    if torch.compiler.is_compiling() or layer.mask is not None or layer.float8:
        return False
    return left.is_cpu and left.dtype == torch.float32 and len(left) > 1.5 * left.shape[1]


def _merged(weight: Tensor, layer: Layer) -> Tensor:
    return torch.addmm(weight, layer.lora_B, layer.lora_A, alpha=layer.scale)


def _dense(layer: Layer, columns: int, dtype: torch.dtype) -> Tensor:
    return dense_weight(layer.weight, layer.format, layer.code_book, columns, dtype)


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
