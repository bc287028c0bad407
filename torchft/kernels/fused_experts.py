"""`Experts.forward` as one autograd function over grouped matmuls.

Only the input and the gate and up projections' output are saved. Backward gathers each expert's tokens again,
and unpacks weights again.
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
from torchft.kernels.fused_linear import GATES, Layer, dense_weight
from torchft.kernels.matmul import matmul
from torchft.model.moe import ExpertLinear, Experts

_ALIGNMENT = 8  # a grouped matmul needs rows that are multiples of 16 bytes
# Each expert has its own number of rows, and oneDNN builds a kernel for each shape. That pays only from this
# many multiplications on.
_LARGE = 2**28
FEW_EXPERTS = 8  # up to this many, LoopedMM makes about as few calls as BatchedMM, and pads nothing
_BATCHES = 3  # BatchedMM takes the experts' first tiles in this many calls, and their others in no more


class Groups(Protocol):
    """Matmuls over rows that are sorted by expert. It is made from where each expert's rows end."""

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each expert's rows times its matrix."""

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, `left.T @ right` over its rows."""


class GroupedMM:
    """One call for all experts. In bf16 on Hopper and Blackwell that is one kernel, with no host read."""

    def __init__(self, ends: Tensor):
        self._ends = ends

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        return torch._grouped_mm(x, matrices, self._ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return torch._grouped_mm(left.T, right, self._ends)


class LoopedMM:
    """A matmul for each expert, on any device and in any dtype. The host waits to learn their sizes."""

    def __init__(self, ends: Tensor):
        self._counts = ends.diff(prepend=ends.new_zeros(1)).tolist()

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        result = x.new_empty(len(x), matrices.shape[2])
        for out, rows, matrix in zip(
            result.split(self._counts), x.split(self._counts), matrices, strict=True
        ):
            if len(rows):
                _matmul_into(out, rows, matrix)
        return result

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        result = left.new_empty(len(self._counts), left.shape[1], right.shape[1])
        for out, a, b in zip(result, left.split(self._counts), right.split(self._counts), strict=True):
            _matmul_into(out, a.T, b)
        return result


def _matmul_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    if left.is_cpu and (left.dtype != torch.float32 or left.numel() * right.shape[1] >= _LARGE):
        out.copy_(matmul(left, right))
    else:
        torch.mm(left, right, out=out)


def batch_shape(rows: int, experts: int) -> tuple[int, int]:
    """The most tiles that one call of BatchedMM takes, and the rows of each.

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
        """[rows, width] -> [tiles, height, width]"""
        return x.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)

    def matrices(self, matrices: Tensor) -> Tensor:
        """Each tile's matrix: a view for neighbouring experts, and otherwise a copy in the same layout."""
        if isinstance(self.experts, slice):
            return matrices[self.experts]
        if matrices.mT.is_contiguous():
            return matrices.mT.index_select(0, self.experts).mT
        return matrices.index_select(0, self.experts)


class BatchedMM:
    """A few batched matmuls for all experts, on any device and in any dtype. The host waits for their sizes.

    Each expert's rows are cut into tiles of one height. The experts' first tiles meet the matrices where they
    lie, and a busy expert's further tiles each get a copy of its matrix. However the tokens are routed, there
    are no more further tiles than experts. So `matmul` makes at most six calls, multiplies at most
    `rows + experts * height` rows, and holds one call's inputs, outputs and copied matrices at a time.
    """

    def __init__(self, ends: Tensor):
        self._spans = list(pairwise([0, *ends.tolist()]))  # where each expert's rows start and stop
        self._batches: list[_Tiles] = []

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        result = x.new_empty(len(x) + 1, matrices.shape[2])  # the last row takes the padding
        for tiles in self._batches_for(x):
            products = torch.bmm(tiles.gather(x), tiles.matrices(matrices))
            result.index_copy_(0, tiles.targets.flatten(), products.flatten(0, 1))
            del products  # before the next ones are made
        return result[:-1]

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        result = left.new_zeros(len(self._spans), left.shape[1], right.shape[1])
        for tiles in self._batches_for(left):
            is_padding = (tiles.targets == len(left))[..., None]
            factors = tiles.gather(left).masked_fill_(is_padding, 0).mT, tiles.gather(right)
            if isinstance(tiles.experts, slice):
                torch.bmm(*factors, out=result[tiles.experts])
            else:
                # A matmul sums each expert's tiles in fp32 and in a fixed order, which `index_add` does not.
                owns = torch.arange(len(result), device=left.device)[:, None] == tiles.experts
                result.flatten(1).addmm_(owns.to(left.dtype), torch.bmm(*factors).flatten(1))
            del factors
        return result

    def _batches_for(self, x: Tensor) -> list[_Tiles]:
        """The tiles of the rows of `x`, which are the same in every call."""
        if not self._batches and len(x):
            self._batches = _cut_into_tiles(self._spans, len(x), x.device)
        return self._batches


def _cut_into_tiles(spans: list[tuple[int, int]], rows: int, device: torch.device) -> list[_Tiles]:
    """Cut each expert's span of the rows into tiles, and group those into batches, the first tiles first."""
    most, height = batch_shape(rows, len(spans))
    # A few rows, as in decoding, leave most experts idle. It is then cheaper to copy the busy ones' matrices.
    first = [(expert, *span) for expert, span in enumerate(spans)] if rows > most else []
    further = [
        (expert, tile_start, stop)
        for expert, (start, stop) in enumerate(spans)
        for tile_start in range(start + height if first else start, stop, height)
    ]
    table = torch.tensor(first + further, dtype=torch.int64).view(-1, 3).to(device, non_blocking=True)
    experts, starts, stops = table.unbind(1)
    indices = starts[:, None] + torch.arange(height, device=device)
    targets = indices.masked_fill_(indices >= stops[:, None], rows)
    sources = targets.clamp(max=rows - 1)

    batches = []
    for start in range(0, len(first), most):
        part = slice(start, min(start + most, len(first)))
        batches.append(_Tiles(part, sources[part], targets[part]))
    for start in range(len(first), len(table), most):
        part = slice(start, start + most)
        batches.append(_Tiles(experts[part], sources[part], targets[part]))
    return batches


@dataclass(frozen=True)
class FusedExperts:
    groups: Callable[[Tensor], Groups] = LoopedMM
    compiled: bool = False  # whether unpacking is

    def __call__(self, experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        args = experts.args
        by_expert, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(args.n_experts, device=x.device)
        groups = self.groups(torch.searchsorted(by_expert, numbers, right=True, out_int32=True))
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=x.device))
        layers = [_layer(linear) for linear in (experts.gate_up_proj, experts.down_proj)]
        plan = _Plan(
            groups, order, places.view_as(chosen), GATES[args.activation], args.n_experts, self.compiled
        )
        tensors = [tensor for p in layers for tensor in (p.weight, p.lora_A, p.lora_B)]
        return _Experts.apply(plan, [(p.format, p.code_book, p.scale) for p in layers], x, weights, *tensors)


def _layer(linear: ExpertLinear) -> Layer:
    """The adapter's matrices are given a first dimension for the expert, and a rank that is aligned."""
    layer = Layer.of(linear, 0, 0)
    if layer.lora_A is None:
        return layer
    A, B = (matrix.unflatten(0, (linear.experts, -1)) for matrix in (layer.lora_A, layer.lora_B))
    if extra := -A.shape[1] % _ALIGNMENT:
        A, B = F.pad(A, (0, 0, 0, extra)), F.pad(B, (0, extra))
    return layer._replace(lora_A=A, lora_B=B)


class _Plan(NamedTuple):
    groups: Groups
    order: Tensor  # the (token, choice) pair of each sorted row
    places: Tensor  # the reverse: [tokens, choices]
    gate: Callable
    experts: int
    compiled: bool

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.order // self.places.shape[1])

    def collect(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows. Unlike `index_add`, it needs no atomics and is deterministic."""
        return F.embedding_bag(self.places, rows, mode="sum")

    def matrices(self, p: Layer, columns: int, dtype: torch.dtype) -> Tensor:
        if p.format is not None and self.compiled:
            packed = p.weight.detach()
            weight = call_compiled(
                dense_weight, packed, p.format, p.code_book, columns, dtype, varying=[packed]
            )
        else:
            weight = dense_weight(p.weight, p.format, p.code_book, columns, dtype)
        return weight.unflatten(0, (self.experts, -1))

    def forward(self, p: Layer, x: Tensor) -> Tensor:
        y = self.groups.matmul(x, self.matrices(p, x.shape[1], x.dtype).mT)
        if p.lora_A is not None:
            y += self.groups.matmul(self.groups.matmul(x, p.lora_A.mT).mul_(p.scale), p.lora_B.mT)
        return y

    def backward(
        self, p: Layer, grad: Tensor, make_x: Callable[[], Tensor], columns: int, trains: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The gradient of the input, and those of the weight and the adapter."""
        groups = self.groups
        grad_x = groups.matmul(grad, self.matrices(p, columns, grad.dtype))
        if p.lora_A is None:
            return grad_x, [groups.outer(grad, make_x()).flatten(0, 1) if trains else None, None, None]
        x, grad_hidden = make_x(), groups.matmul(grad, p.lora_B).mul_(p.scale)
        grad_x += groups.matmul(grad_hidden, p.lora_A)
        hidden = groups.matmul(x, p.lora_A.mT).mul_(p.scale)
        return grad_x, [None, groups.outer(grad_hidden, x), groups.outer(grad, hidden)]


def _layers(tensors: Any, settings: list[tuple]) -> list[Layer]:
    return [
        Layer(weight, None, A, B, None, weight_format, code_book, scale, False)
        for (weight, A, B), (weight_format, code_book, scale) in zip(
            (tensors[:3], tensors[3:]), settings, strict=True
        )
    ]


class _Experts(torch.autograd.Function):
    """The router's weights multiply the down projection's input, so that its output need not be saved."""

    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, settings: list[tuple], x: Tensor, weights: Tensor, *tensors: Any
    ) -> Tensor:
        gate_up, down = _layers(tensors, settings)
        factors = weights.flatten()[plan.order, None].to(x.dtype)
        wide = plan.forward(gate_up, plan.spread(x))
        ctx.plan, ctx.settings = plan, settings
        ctx.save_for_backward(x, factors, wide, *tensors)
        return plan.collect(plan.forward(down, plan.gate(*wide.chunk(2, 1)).value().mul_(factors)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (x, factors, wide, *tensors) = ctx.plan, ctx.saved_tensors
        (gate_up, down), trains = _layers(tensors, ctx.settings), ctx.needs_input_grad[4]
        gated = plan.gate(*wide.chunk(2, 1))
        hidden = gated.value()
        grad, down_grads = plan.backward(
            down, plan.spread(grad), partial(hidden.mul, factors), hidden.shape[1], trains
        )
        grad_weights = hidden.mul_(grad).sum(1, dtype=torch.float32)[plan.places]
        grad = torch.cat(gated.backward(grad.mul_(factors), True), 1)
        del gated, hidden
        grad, gate_up_grads = plan.backward(gate_up, grad, partial(plan.spread, x), x.shape[1], trains)
        return None, None, plan.collect(grad), grad_weights, *gate_up_grads, *down_grads
