"""The seam between a block and its mixer, which is the only part of a block that looks across tokens.

Attention is one mixer. A new kind is a subclass of `Mixer` in a file of its own, and a row of `MIXERS` in
transformer.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor, nn

from torchft.model.adapter_call import ADAPTER_ON, AdapterCall
from torchft.model.args import ModelArgs
from torchft.model.attention import AttentionKernel, Kept, plain_attention
from torchft.model.batch import ContextSlice, Paths
from torchft.model.kv_cache import KVCache
from torchft.model.linear import Linear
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

    # The rest is filled in by execution.py. The defaults are plain PyTorch.
    attention: AttentionKernel = plain_attention
    kept: Kept = None  # where `mix` may leave results, which it is given back when it runs again in backward
    run_block: Callable[..., Tensor] | None = None

    @property
    def generating(self) -> bool:
        return self.state is not None

    def of_nodes(self, nodes: slice | Tensor) -> Self:
        """The context of some of the nodes, for the parts of a block that work token by token."""
        query_scale = None if self.query_scale is None else self.query_scale[nodes]
        return replace(self, cos=self.cos[nodes], sin=self.sin[nodes], query_scale=query_scale)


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

    @abstractmethod
    def new_state(self, kv_cache: type[KVCache], earlier: Sequence[LayerState]) -> LayerState:
        """Make what generation keeps of this layer. In generation, `mix` returns `context.state(*projected)`.

        `kv_cache` is the kind of KV cache to use, and `earlier` has the states of the layers before this one.
        """
