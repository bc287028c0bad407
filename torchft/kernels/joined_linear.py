"""Frozen linear layers that share an input, kept as one matrix that has a margin for their adapters.

LoRA computes `x @ W.T + (x @ A.T) @ B.T`. Its matmuls are thin, so they cost what they read and write, and
most of that is on the wider side of `W`. The adapter's matrix on that side is therefore kept in the margin,
where it joins the large matmul in both directions:

                         the matrix   forward                          backward
    outputs > inputs     [W | B]      y = [x, h] @ [W | B].T           [grad_x, grad_h] = grad @ [W | B]
    otherwise            [W ; A]      [y, h] = x @ [W ; A].T           grad_x = [grad, grad_h] @ [W ; A]

Here `h` is `scale * x @ A.T`, [tokens, rank], and `grad_h` is `scale * grad @ B`. The adapter's other matrix
keeps its thin matmul, and so do the gradients of both: `grad_A = grad_h.T @ x` and `grad_B = grad.T @ h`.
The frozen weights are joined once, and in float8 rounded once. A call writes only the margin.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.kernels.compile import call_compiled
from torchft.kernels.fused_linear import TILE, Input, as_function_output, cat
from torchft.kernels.matmul import add, float8_matmul, matmul
from torchft.model import float8
from torchft.model.adapter_call import AdapterCall
from torchft.model.linear import Linear


class Operand(NamedTuple):
    """The joined matrix as the right side of one direction's matmul, with a row for each output."""

    values: Tensor  # [outputs, inputs], with the margin at the end of one of the two
    scales: Tensor | None = None  # in float8: [outputs, 1]
    # In float8, where the margin is among the inputs: it was divided by this scalar to fit the rows' scales.
    margin_scale: Tensor | None = None

    def multiply(self, parts: Sequence[Tensor], in_margin: Tensor | None = None) -> Tensor:
        """Compute `[*parts, in_margin] @ matrix.T`, from tensors that each have a row for each token.

        The matrix is some layers' frozen weights, stacked, with a margin that holds their LoRA matrices.
        `in_margin` is the low-rank input that meets the margin's columns, and is padded to their width.
        """
        if in_margin is not None:
            if self.margin_scale is not None:
                in_margin = (in_margin * self.margin_scale).to(in_margin.dtype)
            spare = self.values.shape[1] - sum([part.shape[1] for part in parts]) - in_margin.shape[1]
            parts = [*parts, F.pad(in_margin, (0, spare))]
        if self.scales is None:
            return matmul(cat(parts, 1), self.values.T)
        return float8_matmul(_quantize_side_by_side(parts), float8.Rows(self.values, self.scales))


def _quantize_side_by_side(parts: Sequence[Tensor]) -> float8.Rows:
    """Round `torch.cat(parts, 1)` to float8, with one scale for each whole row."""
    if len({part.shape[1] for part in parts}) > 1:
        return float8.quantize(cat(parts, 1))
    # The same values. Compiled, parts of one width are then rounded by the kernel that computes them.
    scales = float8.row_scales(reduce(torch.maximum, [part.abs() for part in parts]))
    return float8.Rows(cat([float8.quantize(part, scales).values for part in parts], 1), scales)


class Joined(NamedTuple):
    """The joined layers as plain values, so that one compiled graph serves all blocks."""

    forward: Operand
    backward: Operand
    widths: list[int]  # of each layer's output
    biases: list[Tensor | None]
    adapted: list[int]  # which of the layers have an adapter
    lora_A: list[Tensor]  # of each of those: [rank, inputs]
    lora_B: list[Tensor]  # [the layer's outputs, rank]
    scale: float


def can_join(layers: Sequence[Linear]) -> bool:
    """Tell whether the layers' weights are frozen and dense, and their adapters plain LoRA at one scale.

    Only such layers can be joined: stacked into one matrix, so that one matmul serves them and their
    adapters. That matmul is in float8 for all of them or for none.
    """
    adapted = [layer for layer in layers if layer.lora_A is not None]
    scales = {layer.lora_scale for layer in adapted}
    return (
        not any(layer.weight.requires_grad or layer.format is not None for layer in layers)
        and not any(layer.lora_dropout or layer.lora_magnitude is not None for layer in adapted)
        and len(scales) <= 1
        and len({layer.float8 for layer in layers}) <= 1
    )


def added_bytes(layers: Sequence[Linear]) -> int:
    """Count how many more bytes the layers take once their weights are stacked into one matrix.

    That is the margin that is left for the adapters, or in float8 two rounded copies: for forward and for
    backward.
    """
    rows, columns = _joined_shape(layers)
    if layers[0].float8:
        return 2 * rows * columns * float8.DTYPE.itemsize
    return rows * columns * layers[0].weight.itemsize - sum(layer.weight.nbytes for layer in layers)


def _margin_width(layers: Sequence[Linear]) -> int:
    """Sum the adapters' ranks, and round that up to a width that matmuls are fast at."""
    ranks = sum(len(layer.lora_A) for layer in layers if layer.lora_A is not None)
    return ranks + -ranks % TILE


def _frozen_shape(layers: Sequence[Linear]) -> tuple[int, int]:
    """Give the rows and columns of the layers' weights, stacked: all their outputs, and their inputs."""
    return sum(layer.out_features for layer in layers), layers[0].in_features


def _joined_shape(layers: Sequence[Linear]) -> tuple[int, int]:
    """Give the shape of the layers' stacked weights, with the margin that holds their LoRA matrices."""
    outputs, inputs = _frozen_shape(layers)
    if _widens(inputs, outputs):
        return outputs, inputs + _margin_width(layers)
    return outputs + _margin_width(layers), inputs


def _widens(inputs: int, outputs: int) -> bool:
    """Tell which form the matrix has: `[W | B]`, with the margin as more columns, or else `[W ; A]`."""
    return outputs > inputs


@torch.inference_mode(False)
@torch.no_grad()
def join_frozen(layers: Sequence[Linear]) -> "_Matrix | _Float8Matrix":
    """Return the matrix in which the layers' frozen weights are stacked, so that one matmul serves all.

    The first call makes it, and later ones refresh it if the weights have been replaced.
    """
    if layers[0] not in _MATRICES:
        _MATRICES[layers[0]] = _Float8Matrix(layers) if layers[0].float8 else _Matrix(layers)
    matrix = _MATRICES[layers[0]]
    matrix.follow([layer.weight for layer in layers])
    return matrix


def join(layers: Sequence[Linear], adapter: AdapterCall, compiled: bool = False) -> Joined:
    """Stack layers that share an input into one matrix, with their current LoRA matrices in its margin.

    One matmul then serves all the layers, and half of each adapter. This is for a forward pass, in which FSDP
    has gathered the adapters.
    """
    matrix = join_frozen(layers)
    widths = [layer.out_features for layer in layers]
    adapted = [index for index, layer in enumerate(layers) if layer.lora_A is not None]
    lora_A: Any = [layers[index].lora_A for index in adapted]
    lora_B: Any = [layers[index].lora_B for index in adapted]
    if adapted:
        first_rows = [sum(widths[:index]) for index in adapted]
        with torch.inference_mode(False), torch.no_grad():
            matrix.write_margin(lora_A, lora_B, first_rows, compiled)
    biases: Any = [layer.bias for layer in layers]
    scale = layers[adapted[0]].adapter_scale(adapter) if adapted else 0.0
    return Joined(matrix.forward, matrix.backward, widths, biases, adapted, lora_A, lora_B, scale)


class _Matrix:
    """The joined matrix in the compute dtype. The layers' weights become views of it."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        """Allocate one matrix for the layers' stacked weights and a margin for LoRA. `follow` fills it."""
        self._outputs, self._inputs = _frozen_shape(layers)
        self._values = layers[0].weight.new_zeros(_joined_shape(layers))
        # Through `.data` they have a version counter of their own. Otherwise autograd would take the margin's
        # being written again, with the same values, for a change in what it has saved.
        self.forward = Operand(self._values.data)
        self.backward = Operand(self._values.T.data)
        self._addresses: list[int] = []

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Copy the frozen weights into the stacked matrix, and make each one a view of its part.

        That is needed at first, and after a program has assigned their `.data`.
        """
        if self._addresses == [weight.data_ptr() for weight in weights]:
            return
        frozen = self._values[: self._outputs, : self._inputs]
        for weight, view in zip(weights, frozen.split([len(weight) for weight in weights]), strict=True):
            weight.data = view.copy_(weight)
        self._addresses = [weight.data_ptr() for weight in weights]

    def write_margin(
        self, lora_A: list[Tensor], lora_B: list[Tensor], starts: list[int], compiled: bool
    ) -> None:
        """Copy the adapters' B or A matrices into the margin. `starts` are their layers' first rows.

        The margin is the spare columns or rows beside the stacked frozen weights: `[W | B]` if there are more
        outputs than inputs, and else `[W ; A]`. The base's matmul then does that half of LoRA too.
        """
        if _widens(self._inputs, self._outputs):
            _place_on_diagonal(self._values[:, self._inputs :], lora_B, starts)
        else:
            ranks = sum(len(A) for A in lora_A)
            torch.cat(lora_A, out=self._values[self._outputs : self._outputs + ranks])


class _Float8Matrix:
    """The joined matrix rounded to float8 twice: by rows for forward, and by columns for backward.

    The layers keep their own weights, so this takes as much memory again as they do.
    """

    def __init__(self, layers: Sequence[Linear]) -> None:
        """Allocate the layers' stacked weights in float8, with a margin of spare room for LoRA's matrices.

        There are two copies: one scaled by rows for forward, and its transpose for backward. `follow` fills
        them.
        """
        self._outputs, self._inputs = _frozen_shape(layers)
        self._margin = _margin_width(layers)
        rows, columns = _joined_shape(layers)
        device = layers[0].weight.device

        def allocate(outputs: int, inputs: int) -> Operand:
            values = torch.zeros(outputs, inputs, dtype=float8.DTYPE, device=device)
            return Operand(values, torch.ones(outputs, 1, device=device), torch.ones((), device=device))

        self._by_rows = allocate(rows, columns)
        self._by_columns = allocate(columns, rows)
        # As in `_Matrix`, autograd is given other version counters.
        self.forward = Operand(*(part.data for part in self._by_rows if part is not None))
        self.backward = Operand(*(part.data for part in self._by_columns if part is not None))
        self._rounded_from: list[tuple[int, int]] = []

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Round the stacked frozen weights into both float8 copies, if they are new or have changed.

        The margin is the spare room beside them, in which LoRA's matrices share the rows' scales.
        """
        state = [(weight.data_ptr(), weight._version) for weight in weights]
        if state == self._rounded_from:
            return
        frozen = torch.cat(list(weights))
        for operand, matrix in (self._by_rows, frozen), (self._by_columns, frozen.T):
            assert operand.scales is not None
            scales = float8.row_scales(matrix)
            # A row of nearly zeros would have a scale so small that the margin beside it could not fit.
            scales = scales.clamp_min(scales.mean() / 4)
            operand.values[: len(matrix), : matrix.shape[1]] = float8.quantize(matrix, scales).values
            operand.scales[: len(matrix)] = scales
        self._rounded_from = state

    def write_margin(
        self, lora_A: list[Tensor], lora_B: list[Tensor], starts: list[int], compiled: bool
    ) -> None:
        """Round the adapters' B or A matrices into both margins. `starts` are their layers' first rows.

        In one of the two operands the margin is more columns, `beside` the frozen weights. In the other,
        which is its transpose, the margin is more rows, `below` them. With the adapters in that spare room,
        the base's float8 matmul does half of LoRA too.
        """
        if _widens(self._inputs, self._outputs):
            margin = lora_B[0].new_zeros(self._outputs, self._margin)
            _place_on_diagonal(margin, lora_B, starts)
            beside = self._by_rows
            below = self._by_columns
        else:
            stacked = torch.cat(lora_A)
            margin = F.pad(stacked.T, (0, self._margin - len(stacked)))
            beside = self._by_columns
            below = self._by_rows
        assert beside.scales is not None and beside.margin_scale is not None and below.scales is not None
        margin = margin.contiguous()
        if compiled:
            as_rows, as_columns = call_compiled(_round_margin, margin, beside.scales, varying=())
        else:
            as_rows, as_columns = _round_margin(margin, beside.scales)
        below.values[-self._margin :] = as_rows.values
        below.scales[-self._margin :] = as_rows.scales
        beside.values[:, -self._margin :] = as_columns.values
        beside.margin_scale.copy_(as_columns.scales)


def _round_margin(margin: Tensor, row_scales: Tensor) -> tuple[float8.Rows, float8.Rows]:
    """Round LoRA's part of a joined matrix (its margin, [frozen rows, margin]) to float8, in two ways.

    The first result is for appending as more rows, and has scales of its own. The second is for appending as
    more columns: it shares the frozen rows' scales, and is divided by one number more to fit them.
    `Operand.multiply` multiplies its input by that number.
    """
    relative = margin / row_scales
    scale = float8.row_scales(relative).amax()
    return float8.quantize(margin.T), float8.quantize(relative, scale)


# The joined matrices, each under the first of its layers.
_MATRICES = WeakKeyDictionary[Linear, _Matrix | _Float8Matrix]()


def _place_on_diagonal(margin: Tensor, lora_B: Sequence[Tensor], starts: Sequence[int]) -> None:
    """Write the adapters' B matrices into `margin`, the spare columns beside the stacked weights.

    Each B gets its layer's rows, which begin at its start, and columns of its own. So it meets only its own
    adapter's low-rank input.
    """
    column = 0
    for start, B in zip(starts, lora_B, strict=True):
        margin[start : start + len(B), column : column + B.shape[1]] = B
        column += B.shape[1]


def joined_linears(
    joined: Joined, make_input: Callable[..., Input], source: Tensor, factor: Any = None
) -> tuple[Tensor, ...]:
    """Compute each layer's output for the input `make_input(source, factor)`, as `fused_linears` does.

    `joined` has the layers' frozen weights stacked in one matrix, with room for their adapters. The input is,
    say, the norm of `source` with the weight `factor`. It comes as a function so that backward can make it
    again, and need not keep it.
    """
    # The tensors that need gradients must be the function's direct arguments.
    frozen = joined._replace(biases=[], lora_A=[], lora_B=[])
    outputs = _JoinedLinears.apply(frozen, make_input, source, factor, *joined.lora_A, *joined.lora_B)
    return tuple([y if bias is None else y + bias for y, bias in zip(outputs, joined.biases, strict=True)])


def _split_adapters(adapters: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Split `_JoinedLinears`' last arguments into the adapters' A matrices and their B matrices."""
    count = len(adapters) // 2
    return adapters[:count], adapters[count:]


class _JoinedLinears(torch.autograd.Function):
    """This autograd node computes the formulas at the top of this file.

    `hidden` is all the adapters' `h`, side by side. Backward computes the shared input again, so that only
    `hidden` and that input's own inputs are saved.
    """

    @staticmethod
    def forward(
        ctx: Any, joined: Joined, make_input: Callable, source: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        """Apply the joined layers to the shared input, [tokens, inputs], and return each layer's output.

        Their frozen weights W are stacked in one matrix, which also holds LoRA's B or A. `h` is
        `scale * x @ A.T`, and the input is `make_input(source, factor)`, such as a norm with its weight.
        """
        # `factor` is not a parameter: without gradients, Dynamo leaves `ctx` out of a call that has as many
        # arguments as `forward` has parameters, and a layer with one adapter would make such a call.
        factor, *adapters = rest
        ctx.joined = joined
        ctx.make_input = make_input
        lora_A, lora_B = _split_adapters(adapters)
        ranks = [len(A) for A in lora_A]
        width = sum(joined.widths)
        shared_input = make_input(source, factor)
        x = shared_input.value()
        if not adapters:
            hidden = None
            outputs = list(joined.forward.multiply([x]).split(joined.widths, 1))
        elif _widens(x.shape[1], width):  # y = [x, h] @ [W | B].T
            hidden = shared_input.project(cat(lora_A, 0)) * joined.scale
            outputs = list(joined.forward.multiply([x], hidden).split(joined.widths, 1))
        else:  # [y, h] = x @ [W ; A].T, and then each y gains its h @ B.T
            both = joined.forward.multiply([x])
            hidden = both[:, width : width + sum(ranks)] * joined.scale
            outputs = list(both[:, :width].split(joined.widths, 1))
            for index, B, own_hidden in zip(joined.adapted, lora_B, hidden.split(ranks, 1), strict=True):
                outputs[index] = as_function_output(add(matmul(own_hidden, B.T), outputs[index]))
        ctx.save_for_backward(source, factor, hidden, *adapters)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the shared input's own inputs and of the adapters. The base is frozen.

        The layers' weights W are stacked in one matrix, which also holds LoRA's B or A. `hidden`, or `h`, is
        forward's `scale * x @ A.T`.
        """
        joined: Joined = ctx.joined
        source, factor, hidden, *adapters = ctx.saved_tensors
        _joined, _make_input, _source, factor_needs_grad, *_adapters = ctx.needs_input_grad
        shared_input = ctx.make_input(source, factor)
        if not adapters:
            return None, None, *shared_input.backward(joined.backward.multiply(grads), factor_needs_grad)

        lora_A, lora_B = _split_adapters(adapters)
        ranks = [len(A) for A in lora_A]
        inputs = lora_A[0].shape[1]
        adapted_grads = [grads[index] for index in joined.adapted]
        if _widens(inputs, sum(joined.widths)):  # [grad_x, grad_h] = grad @ [W | B], plus grad_h @ A
            both = joined.backward.multiply(grads)
            grad_hidden = both[:, inputs : inputs + sum(ranks)] * joined.scale
            grad_x = add(matmul(grad_hidden, cat(lora_A, 0)), both[:, :inputs])
        else:  # grad_x = [grad, grad_h] @ [W ; A]
            through_B = [matmul(grad, B) for grad, B in zip(adapted_grads, lora_B, strict=True)]
            grad_hidden = cat(through_B, 1) * joined.scale
            grad_x = joined.backward.multiply(grads, grad_hidden)
        grad_As = shared_input.projection_gradient(grad_hidden).split(ranks)
        hiddens = hidden.split(ranks, 1)
        grad_Bs = [matmul(grad.T, own) for grad, own in zip(adapted_grads, hiddens, strict=True)]
        return None, None, *shared_input.backward(grad_x, factor_needs_grad), *grad_As, *grad_Bs
