"""The seam between a block and its mixer, which is the only part of a block that looks across tokens.

Attention is one mixer. A new kind is a subclass of `Mixer` in a file of its own, and a row of `MIXERS` in
transformer.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchft.model.adapter_call import ADAPTER_ON, AdapterCall
from torchft.model.args import ModelArgs
from torchft.model.attention import AttentionKernel, Kept, plain_attention
from torchft.model.batch import ContextSlice, Paths
from torchft.model.delta_rule import DeltaRuleKernel, plain_delta_rule
from torchft.model.kv_cache import KVCache
from torchft.model.linear import Linear, linears
from torchft.model.links import NO_LINKS, BlockOutput, Links
from torchft.model.moe import ExpertLoad
from torchft.model.state import BoundState, LayerState


@dataclass(frozen=True)
class Context:
    """All that one block needs to know of a forward pass, apart from its input."""

    paths: Paths  # the prefix tree, which says which nodes come before which
    cos: Tensor  # RoPE's tables, [nodes, 1, rotary_dim]
    sin: Tensor
    query_scale: Tensor | None = None  # [nodes, 1, 1]
    adapter: AdapterCall = ADAPTER_ON
    expert_load: ExpertLoad | None = None  # which is told of the routers' choices
    rows: Tensor | None = None  # in the last block: the only nodes whose output is wanted
    state: BoundState | None = None  # in generation, where it takes the place of `paths`
    context_slice: ContextSlice | None = None  # under context parallelism, where `paths` spans all slices
    links: Links = NO_LINKS  # what the block exchanges with others, beside the residual stream

    # The rest is filled in by execution.py. The defaults are plain PyTorch.
    attention: AttentionKernel = plain_attention
    delta_rule: DeltaRuleKernel = plain_delta_rule
    kept: Kept = None  # where `mix` may leave results, which it is given back when it runs again in backward
    run_block: Callable[..., BlockOutput] | None = None

    @property
    def generating(self) -> bool:
        return self.state is not None

    def of_nodes(self, nodes: slice | Tensor) -> Self:
        """The context of some of the nodes, for the parts of a block that work token by token."""
        query_scale = None if self.query_scale is None else self.query_scale[nodes]
        return replace(self, cos=self.cos[nodes], sin=self.sin[nodes], query_scale=query_scale)


class Heads(NamedTuple):
    """The shape of attention's operands for one node."""

    queries: int
    keys: int  # there are as many heads of values
    width: int


class Cost(NamedTuple):
    """The memory that a mixer takes in training, in bytes for each node. The planner adds these up."""

    operands: int  # what `project` gives
    output: int  # what `mix` gives
    saved: int = 0  # what else the mixer saves for backward, apart from its norms' and adapters' inputs
    temporaries: int = 0  # what the backward of `mix` allocates, with its operands' gradients
    kept: int = 0  # what `mix` leaves in `Context.kept`
    normed_width: int = 0  # how many values go through the mixer's own norms. It is a count, and not bytes
    # What `mix` gives to `Context.attention`, whose temporaries the planner knows for each device.
    attention: Heads | None = None


def heads_per_rank(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """Count one rank's query heads and KV heads under context parallelism.

    Heads are repeated where the ranks do not divide them.
    """
    queries = math.ceil(heads / ranks)
    return queries, queries // math.gcd(queries, heads // kv_heads)


class Mixer(nn.Module, ABC):
    """A layer that lets each token read the tokens before it, in three steps: project, mix and output.

    Only `mix` looks across tokens. The other two may be given any subset of the nodes, which is how a long
    sequence runs in tiles. A subclass writes those steps, and leaves `forward` as it is.
    """

    # The mixer's attribute in its block, and so a part of its parameters' names.
    module_name: ClassVar[str] = "self_attn"
    # True if all that `mix` takes and gives is [nodes, heads, width], and it reads no weights, so that it
    # can be given any of the heads. Context parallelism needs that, and is refused otherwise.
    splits_by_head: ClassVar[bool] = False

    def __init__(self, args: ModelArgs, layer: int):
        super().__init__()
        self.args = args
        self.layer = layer

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Compute the block's update from its normed input. Both are [nodes, dim]."""
        return self.output(self.mix_all_nodes(self.project(x, context), context))

    def mix_all_nodes(self, projected: Sequence[Tensor], context: Context) -> Tensor:
        """Run `mix`. Under context parallelism, the ranks trade their nodes for heads around it."""
        if context.context_slice is None:
            return self.mix(projected, context)
        return context.context_slice.mix_by_head(lambda own_heads: self.mix(own_heads, context), projected)

    @abstractmethod
    def project(self, x: Tensor, context: Context) -> Sequence[Tensor]:
        """Turn each token of `x`, [nodes, dim], into the operands of `mix`, each [nodes, ...]."""

    @abstractmethod
    def mix(self, projected: Sequence[Tensor], context: Context) -> Tensor:
        """Give each node what it reads from itself and its ancestors in `context.paths`, [nodes, ...]."""

    @abstractmethod
    def output(self, mixed: Tensor) -> Tensor:
        """Turn each token of what `mix` gave into the block's update, [nodes, dim]."""

    @abstractmethod
    def input_layers(self) -> list[Linear]:
        """List the linear layers that `project` runs. `output` runs the mixer's others."""

    def output_layers(self) -> list[Linear]:
        """List the linear layers that `output` runs."""
        input_layers = self.input_layers()
        return [layer for layer in linears(self) if layer not in input_layers]

    @abstractmethod
    def flops(self, paths: Paths) -> int:
        """Count the FLOPs of one forward pass of `mix` over a prefix tree."""

    @abstractmethod
    def cost(self, itemsize: int, ranks: int = 1) -> Cost:
        """State the mixer's memory in a dtype of `itemsize` bytes, on one of `ranks` that split it."""

    @classmethod
    def initial_value(cls, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor | None:
        """Draw a parameter's fp32 value for `model.init = "random"`, or give None for the usual rule.

        `name` is the parameter's name inside the mixer, such as `q_proj.weight`.
        """
        return None

    @abstractmethod
    def new_state(self, kv_cache: type[KVCache], earlier: Sequence[LayerState]) -> LayerState:
        """Make what generation keeps of this layer. In generation, `mix` returns `context.state(*projected)`.

        `kv_cache` is the kind of KV cache to use, and `earlier` has the states of the layers before this one.
        """


class Stages(NamedTuple):
    """A block's parts as it was built, in the order in which they run.

    Whatever depends on that order reads it here: the dropout masks of tiles, the FLOPs and the planner.
    """

    input_norm: nn.Module
    before_mixing: list[Linear]
    mixer: Mixer
    after_mixing: list[list[Linear]]  # the layers of each inner list run side by side

    @property
    def layers_after_mixing(self) -> list[Linear]:
        return [layer for stage in self.after_mixing for layer in stage]
