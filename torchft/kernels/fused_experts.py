"""`Experts.forward` as one autograd function over grouped matmuls.

Each token has a row for each expert that it chose, and the rows are sorted by expert. A grouped matmul,
written `@@` here, multiplies each expert's rows by that expert's matrix. With w the router's weight of a row:

    forward     gate, up = spread(x) @@ W_gate_up.T               [rows, 2 * ffn]
                hidden = activation(gate) * up                    [rows, ffn]
                y = collect((w * hidden) @@ W_down.T)             [tokens, dim]

    backward    g = spread(grad_y) @@ W_down                      [rows, ffn]
                grad_w = the sum of hidden * g in each row
                grad_gate, grad_up = the activation's backward of w * g
                grad_x = collect([grad_gate, grad_up] @@ W_gate_up)

`spread` copies each token to its rows, and `collect` sums them. Adapters are added as in fused_linear.py.
Since w multiplies the down projection's input, its output need not be saved: only x, w, gate and up are.
Backward spreads x again, and unpacks packed weights again.

Biases, [experts, outputs], are added by a thin matmul with a matrix that says whose each row is. That needs
no copy of a bias for each row, and its gradient is a matmul too, with no atomics.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.kernels.compile import call_compiled
from torchft.kernels.fused_linear import (
    GATES,
    Input,
    Layer,
    LayerInputs,
    by_layer,
    dense_weight,
    put_together,
    take_apart,
)
from torchft.kernels.matmul import matmul
from torchft.model.adapter_call import ADAPTER_ON, AdapterCall
from torchft.model.args import ModelArgs
from torchft.model.moe import ExpertLinear, Experts, split_gate_up

_ALIGNMENT = 8  # a grouped matmul needs rows that are multiples of 16 bytes
# Each expert has its own number of rows, and oneDNN builds a kernel for each shape. That pays only from this
# many multiplications on.
_LARGE = 2**28
FEW_EXPERTS = 8  # up to this many, LoopedMM makes about as few calls as BatchedMM, and pads nothing
_BATCHES = 3  # BatchedMM takes the experts' first tiles in this many calls, and their others in no more


class Groups(Protocol):
    """Grouped matmuls over rows that are sorted by expert. It is made from where each expert's rows end."""

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each expert's rows by its matrix: [rows, n], [experts, n, m] -> [rows, m]."""

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute `left.T @ right` over each expert's rows: [rows, n], [rows, m] -> [experts, n, m]."""


class GroupedMM:
    """`Groups` by one call for all experts. In bf16 on Hopper and Blackwell, it has no host read."""

    def __init__(self, ends: Tensor):
        self._ends = ends

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        return torch._grouped_mm(x, matrices, self._ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return torch._grouped_mm(left.T, right, self._ends)


class LoopedMM:
    """`Groups` by a matmul for each expert, on any device and in any dtype. The host waits for the sizes."""

    def __init__(self, ends: Tensor):
        self._counts = ends.diff(prepend=ends.new_zeros(1)).tolist()

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each expert's rows by its matrix: [rows, n], [experts, n, m] -> [rows, m]."""
        result = x.new_empty(len(x), matrices.shape[2])
        for out, rows, matrix in zip(
            result.split(self._counts), x.split(self._counts), matrices, strict=True
        ):
            if len(rows):
                _matmul_into(out, rows, matrix)
        return result

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute `left.T @ right` over each expert's rows, as a weight's gradient needs: [experts, n, m]."""
        result = left.new_empty(len(self._counts), left.shape[1], right.shape[1])
        by_expert = zip(result, left.split(self._counts), right.split(self._counts), strict=True)
        for out, left_rows, right_rows in by_expert:
            _matmul_into(out, left_rows.T, right_rows)
        return result


def _matmul_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Write `left @ right` into `out`, through a CPU's faster backends where those are worth a copy."""
    if left.is_cpu and (left.dtype != torch.float32 or left.numel() * right.shape[1] >= _LARGE):
        out.copy_(matmul(left, right))
    else:
        torch.mm(left, right, out=out)


def batch_shape(rows: int, experts: int) -> tuple[int, int]:
    """Give the most tiles that one call of BatchedMM takes, and the height of a tile in rows.

    A tile is a little higher than the average expert's share, so that most experts need only one.
    """
    average = ceil(rows / experts)
    return ceil(experts / _BATCHES), average + min(max(average // 2, 8), 64)


class _Tiles(NamedTuple):
    """The tiles of one batched matmul. Each holds rows of one expert, padded to the common height."""

    experts: slice | Tensor  # whose each tile is: neighbouring experts, or any of them as indices [tiles]
    sources: Tensor  # [tiles, height]: each row's index. Padding repeats the last row of all
    targets: Tensor  # the same, but padding has the index after the last row

    def gather(self, x: Tensor) -> Tensor:
        """Copy the rows of `x` into their tiles: [rows, width] -> [tiles, height, width]."""
        return x.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)

    def matrices(self, matrices: Tensor) -> Tensor:
        """Pick each tile's matrix: a view for neighbouring experts, or else a copy in the same layout."""
        if isinstance(self.experts, slice):
            return matrices[self.experts]
        if matrices.mT.is_contiguous():
            return matrices.mT.index_select(0, self.experts).mT
        return matrices.index_select(0, self.experts)


class BatchedMM:
    """`Groups` by a few batched matmuls, on any device and in any dtype. The host waits for the sizes.

    Each expert's rows are cut into tiles of one height. The experts' first tiles meet the matrices where they
    lie, and a busy expert's further tiles each get a copy of its matrix. However the tokens are routed, there
    are no more further tiles than experts. So `matmul` makes at most six calls, multiplies at most
    `rows + experts * height` rows, and holds one call's inputs, outputs and copied matrices at a time.
    """

    def __init__(self, ends: Tensor):
        self._spans = list(pairwise([0, *ends.tolist()]))  # where each expert's rows start and stop
        self._batches: list[_Tiles] = []

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each expert's rows by its matrix: [rows, n], [experts, n, m] -> [rows, m].

        A tile is some of one expert's rows, padded to a common height so that `bmm` can take many at once.
        """
        result = x.new_empty(len(x) + 1, matrices.shape[2])  # the last row takes the padding
        for tiles in self._batches_for(x):
            products = torch.bmm(tiles.gather(x), tiles.matrices(matrices))
            result.index_copy_(0, tiles.targets.flatten(), products.flatten(0, 1))
            del products  # before the next ones are made
        return result[:-1]

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute `left.T @ right` over each expert's rows, as a weight's gradient needs: [experts, n, m].

        A tile is some of one expert's rows, padded to a common height so that `bmm` can take many at once.
        """
        result = left.new_zeros(len(self._spans), left.shape[1], right.shape[1])
        for tiles in self._batches_for(left):
            is_padding = (tiles.targets == len(left))[..., None]
            left_tiles = tiles.gather(left).masked_fill_(is_padding, 0).mT  # [tiles, n, height]
            right_tiles = tiles.gather(right)  # [tiles, height, m]
            if isinstance(tiles.experts, slice):
                torch.bmm(left_tiles, right_tiles, out=result[tiles.experts])
            else:
                # A matmul sums each expert's tiles in fp32 and in a fixed order, which `index_add` does not.
                owns = torch.arange(len(result), device=left.device)[:, None] == tiles.experts
                result.flatten(1).addmm_(owns.to(left.dtype), torch.bmm(left_tiles, right_tiles).flatten(1))
            del left_tiles, right_tiles  # before the next ones are made
        return result

    def _batches_for(self, x: Tensor) -> list[_Tiles]:
        """Give the batches of tiles for the rows of `x`. They are the same in every call, and cut once."""
        if not self._batches and len(x):
            self._batches = _cut_into_tiles(self._spans, len(x), x.device)
        return self._batches


def _cut_into_tiles(spans: list[tuple[int, int]], rows: int, device: torch.device) -> list[_Tiles]:
    """Cut each expert's span of the rows into tiles of one height, in batches for `torch.bmm`.

    A row is a token that was routed to an expert, and a tile is some of one expert's rows, padded. The
    batches of the experts' first tiles come first, and then those of the busy experts' further tiles.
    """
    tiles_per_batch, height = batch_shape(rows, len(spans))
    # A few rows, as in decoding, leave most experts idle. It is then cheaper to copy the busy ones' matrices,
    # so all tiles count as further ones.
    has_first_tiles = rows > tiles_per_batch
    # A tile is (its expert, its first row, the end of its expert's rows).
    first_tiles = [(expert, *span) for expert, span in enumerate(spans)] if has_first_tiles else []
    further_tiles = [
        (expert, tile_start, stop)
        for expert, (start, stop) in enumerate(spans)
        for tile_start in range(start + height if has_first_tiles else start, stop, height)
    ]
    table = torch.tensor(first_tiles + further_tiles, dtype=torch.int64).view(-1, 3)
    experts, starts, stops = table.to(device, non_blocking=True).unbind(1)
    indices = starts[:, None] + torch.arange(height, device=device)  # [tiles, height]
    targets = indices.masked_fill_(indices >= stops[:, None], rows)
    sources = targets.clamp(max=rows - 1)

    batches = []
    for start in range(0, len(first_tiles), tiles_per_batch):
        part = slice(start, min(start + tiles_per_batch, len(first_tiles)))
        batches.append(_Tiles(part, sources[part], targets[part]))
    for start in range(len(first_tiles), len(table), tiles_per_batch):
        part = slice(start, start + tiles_per_batch)
        batches.append(_Tiles(experts[part], sources[part], targets[part]))
    return batches


class ClampedSwiGLU(Input):
    """The input is `clamped_swiglu(gate, up)`: silu(alpha * gate) / alpha * (up + 1), with both clamped."""

    def __init__(self, gate: Tensor, up: Tensor, limit: float, alpha: float):
        self.gate = gate
        self.up = up
        self.limit = limit
        self.alpha = alpha
        clamped = gate.clamp(max=limit)
        self.activated = (alpha * clamped).sigmoid_().mul_(clamped)

    def value(self) -> Tensor:
        return self._factor().mul_(self.activated)

    def backward(self, grad: Tensor, factor_needs_grad: bool) -> tuple[Tensor, Tensor]:
        """Compute the gradients of `gate` and `up`, in place. Each is zero where its input was clamped."""
        grad_up = self.activated.mul_(grad).masked_fill_(self.up.abs() > self.limit, 0)
        grad_gate = torch.ops.aten.silu_backward(grad.mul_(self._factor()), self.alpha * self.gate)
        return grad_gate.masked_fill_(self.gate > self.limit, 0), grad_up

    def _factor(self) -> Tensor:
        return self.up.clamp(-self.limit, self.limit).add_(1)


@dataclass(frozen=True)
class FusedExperts:
    """The kernel that stands in for `Experts.forward`."""

    groups: Callable[[Tensor], Groups] = LoopedMM
    compiled: bool = False  # whether packed weights are unpacked by a compiled kernel

    def __call__(
        self, experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor, adapter: AdapterCall = ADAPTER_ON
    ) -> Tensor:
        """Mix the experts' outputs for `x`, [tokens, dim]. `chosen` and `weights` are [tokens, choices]."""
        args = experts.args
        expert_of_row, order = chosen.flatten().sort(stable=True)
        all_experts = torch.arange(args.n_experts, device=x.device)
        ends = torch.searchsorted(expert_of_row, all_experts, right=True, out_int32=True)
        groups = self.groups(ends)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=x.device))
        plan = _Plan(groups, order, places.view_as(chosen), chosen, args, self.compiled)
        layers = [_layer(linear, adapter) for linear in (experts.gate_up_proj, experts.down_proj)]
        settings, tensors = take_apart(layers)
        y = _Experts.apply(plan, settings, x, weights, *tensors)
        if experts.down_proj.bias is None:
            return y
        # A token gets each of its experts' biases, times the router's weight of that expert.
        shares = x.new_zeros(len(x), args.n_experts).scatter(1, chosen, weights.to(x.dtype))
        return torch.addmm(y, shares, experts.down_proj.bias.view(args.n_experts, -1))


def _layer(linear: ExpertLinear, adapter: AdapterCall) -> Layer:
    """Read a projection's values, with A as [experts, rank, inputs] and B as [experts, outputs, rank].

    The rank is padded with zeros to the alignment that a grouped matmul needs.
    """
    layer = Layer.of(linear, 0, adapter)  # experts have no dropout, so no tokens need a mask
    if layer.lora_A is None:
        return layer
    lora_A = layer.lora_A.unflatten(0, (linear.experts, -1))
    lora_B = layer.lora_B.unflatten(0, (linear.experts, -1))
    padding = -lora_A.shape[1] % _ALIGNMENT
    if padding:
        lora_A = F.pad(lora_A, (0, 0, 0, padding))
        lora_B = F.pad(lora_B, (0, padding))
    return layer._replace(lora_A=lora_A, lora_B=lora_B)


class _Plan(NamedTuple):
    """How one call's tokens are sorted into rows, and the projections over those rows."""

    groups: Groups
    order: Tensor  # [rows]: each row's index among the flattened (token, choice) pairs
    places: Tensor  # [tokens, choices]: the reverse, each pair's row
    chosen: Tensor  # [tokens, choices]: each pair's expert
    args: ModelArgs
    compiled: bool

    def gate(self, gate_up: Tensor) -> Input:
        """Set up the gated activation of the first projection's output, [rows, 2 * ffn]."""
        args = self.args
        gate, up = split_gate_up(gate_up, args.interleaved_experts)
        if args.swiglu_limit:
            return ClampedSwiGLU(gate, up, args.swiglu_limit, args.swiglu_alpha)
        return GATES[args.activation](gate, up)

    def join_gate_up(self, gate: Tensor, up: Tensor) -> Tensor:
        """Undo `split_gate_up`: each [rows, ffn] -> [rows, 2 * ffn]."""
        if self.args.interleaved_experts:
            return torch.stack([gate, up], 2).flatten(1)
        return torch.cat([gate, up], 1)

    def expert_of_row(self) -> Tensor:
        """List each row's expert, [rows]."""
        return self.chosen.flatten()[self.order]

    def owners(self, dtype: torch.dtype) -> Tensor:
        """Make a matrix, [rows, experts], that is 1 at each row's expert and 0 elsewhere."""
        experts = torch.arange(self.args.n_experts, device=self.chosen.device)
        return (self.expert_of_row()[:, None] == experts).to(dtype)

    def spread(self, x: Tensor) -> Tensor:
        """Copy each token to its rows: [tokens, width] -> [rows, width]."""
        return x.index_select(0, self.order // self.places.shape[1])

    def collect(self, rows: Tensor) -> Tensor:
        """Sum each token's rows: [rows, width] -> [tokens, width].

        Unlike `index_add`, an embedding bag needs no atomics and is deterministic.
        """
        return F.embedding_bag(self.places, rows, mode="sum")

    def matrices(self, layer: Layer, columns: int, dtype: torch.dtype) -> Tensor:
        """Give a projection's weight as [experts, outputs, columns], unpacked if it is packed."""
        if layer.format is not None and self.compiled:
            packed = layer.weight.detach()
            weight = call_compiled(
                dense_weight, packed, layer.format, layer.code_book, columns, dtype, varying=[packed]
            )
        else:
            weight = dense_weight(layer.weight, layer.format, layer.code_book, columns, dtype)
        return weight.unflatten(0, (self.args.n_experts, -1))

    def forward(self, layer: Layer, x: Tensor) -> Tensor:
        """Project each row with its expert's matrix and adapter: [rows, inputs] -> [rows, outputs]."""
        if layer.format is not None and len(x) <= self.args.n_experts // 2:
            y = self._with_own_matrices(layer, x)
        else:
            y = self.groups.matmul(x, self.matrices(layer, x.shape[1], x.dtype).mT)
        if layer.lora_A is not None:
            hidden = self.groups.matmul(x, layer.lora_A.mT).mul_(layer.scale)
            y += self.groups.matmul(hidden, layer.lora_B.mT)
        return y

    def _with_own_matrices(self, layer: Layer, x: Tensor) -> Tensor:
        """Multiply each row by a matrix that is unpacked for it alone: [rows, inputs] -> [rows, outputs].

        With far fewer rows than experts, as in decoding, that spares unpacking those that nobody chose.
        """
        by_expert = layer.weight.unflatten(0, (self.args.n_experts, -1))  # [experts, outputs, words]
        packed = by_expert.index_select(0, self.expert_of_row())  # [rows, outputs, words]
        weights = dense_weight(packed.flatten(0, 1), layer.format, layer.code_book, x.shape[1], x.dtype)
        return torch.bmm(x[:, None], weights.unflatten(0, packed.shape[:2]).mT)[:, 0]

    def backward(
        self, layer: Layer, grad: Tensor, make_x: Callable[[], Tensor], columns: int, weight_trains: bool
    ) -> tuple[Tensor, LayerInputs]:
        """Compute the gradients of `forward`'s input, [rows, columns], and of the layer's tensors.

        `make_x` computes that input again. It is called only if a weight or an adapter trains.
        """
        groups = self.groups
        grad_x = groups.matmul(grad, self.matrices(layer, columns, grad.dtype))
        if layer.lora_A is None:
            grad_weight = groups.outer(grad, make_x()).flatten(0, 1) if weight_trains else None
            return grad_x, LayerInputs(weight=grad_weight)
        x = make_x()
        grad_hidden = groups.matmul(grad, layer.lora_B).mul_(layer.scale)  # [rows, rank]
        grad_x += groups.matmul(grad_hidden, layer.lora_A)
        hidden = groups.matmul(x, layer.lora_A.mT).mul_(layer.scale)  # [rows, rank]
        return grad_x, LayerInputs(lora_A=groups.outer(grad_hidden, x), lora_B=groups.outer(grad, hidden))


class _Experts(torch.autograd.Function):
    """This autograd node computes the formulas at the top of this file.

    `settings` and `tensors` are from `take_apart`.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, settings: list[Layer], x: Tensor, weights: Tensor, *tensors: Any
    ) -> Tensor:
        """Sum the outputs of each token's experts, by the router's `weights`: [tokens, dim] in and out."""
        gate_up_proj, down_proj = put_together(settings, tensors)
        row_weights = weights.flatten()[plan.order, None].to(x.dtype)  # [rows, 1]
        gate_up = plan.forward(gate_up_proj, plan.spread(x))
        if gate_up_proj.bias is not None:
            gate_up.addmm_(plan.owners(x.dtype), gate_up_proj.bias.view(plan.args.n_experts, -1))
        ctx.plan = plan
        ctx.settings = settings
        ctx.save_for_backward(x, row_weights, gate_up, *tensors)
        weighted = plan.gate(gate_up).value().mul_(row_weights)
        outputs = plan.forward(down_proj, weighted)
        del weighted  # before the result is allocated
        return plan.collect(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `forward`'s arguments, from that of its output, [tokens, dim]."""
        plan: _Plan = ctx.plan
        x, row_weights, gate_up, *tensors = ctx.saved_tensors
        gate_up_proj, down_proj = put_together(ctx.settings, tensors)
        _plan, _settings, _x, _weights, *tensor_needs_grad = ctx.needs_input_grad
        gate_up_needs_grad, down_needs_grad = by_layer(tensor_needs_grad)

        # `grad` is rebound at each stage, so that the last stage's is freed.
        gated = plan.gate(gate_up)
        hidden = gated.value()
        grad, down_grads = plan.backward(
            down_proj,
            plan.spread(grad),
            partial(hidden.mul, row_weights),
            hidden.shape[1],
            down_needs_grad.weight,
        )
        grad_weights = hidden.mul_(grad).sum(1, dtype=torch.float32)[plan.places]  # [tokens, choices]
        grad_gate, grad_up = gated.backward(grad.mul_(row_weights), factor_needs_grad=True)
        assert grad_up is not None
        grad = plan.join_gate_up(grad_gate, grad_up)
        del gated, hidden, grad_gate, grad_up
        grad_bias = (plan.owners(grad.dtype).T @ grad).flatten() if gate_up_needs_grad.bias else None
        grad, gate_up_grads = plan.backward(
            gate_up_proj, grad, partial(plan.spread, x), x.shape[1], gate_up_needs_grad.weight
        )
        gate_up_grads = gate_up_grads._replace(bias=grad_bias)
        return None, None, plan.collect(grad), grad_weights, *gate_up_grads, *down_grads
