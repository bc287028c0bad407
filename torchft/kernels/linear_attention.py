"""The delta rule on the Triton kernels of flash-linear-attention, an optional package for GPUs.

Its operator takes sequences end to end, each with a state to start from. So a prefix tree takes one call for
each of its levels: the segments that begin a sequence, then their children, and so on.
"""

from collections import defaultdict
from functools import lru_cache
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from torchft.model.batch import Paths
from torchft.model.delta_rule import Operands


def has_fla() -> bool:
    return find_spec("fla") is not None


def fla_delta_rule(operands: Operands, paths: Paths) -> Tensor:
    """Compute `plain_delta_rule` with flash-linear-attention."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    lengths = tuple(segment.stop - segment.start for segment in paths.segments)
    levels = _levels(lengths, tuple(paths.parents), operands.v.device)
    if len(levels) == 1:
        by_level = [list(operands)]
    else:
        pieces = [operand.split(lengths) for operand in operands]
        by_level = [[torch.cat([of[index] for index in level.segments]) for of in pieces] for level in levels]

    outputs: dict[int, Tensor] = {}  # by segment
    ends: dict[int | None, Tensor] = {}  # the state after each segment of the level before
    for level, (q, k, v, log_decay, beta) in zip(levels, by_level, strict=True):
        output, states = chunk_gated_delta_rule(
            q[None],
            k[None],
            v[None],
            g=log_decay[None],
            beta=beta[None],
            initial_state=torch.stack([ends[parent] for parent in level.parents]) if ends else None,
            output_final_state=level is not levels[-1],
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=level.bounds,
            cu_seqlens_cpu=level.host_bounds,
        )
        if len(levels) == 1:
            return output.squeeze(0)
        of_segments = output.squeeze(0).split([lengths[index] for index in level.segments])
        outputs |= zip(level.segments, of_segments, strict=True)
        if states is not None:
            ends = dict(zip(level.segments, states.unbind(), strict=True))
    return torch.cat([outputs[index] for index in range(len(lengths))])


class _Level(NamedTuple):
    """The segments of a prefix tree that have the same number of ancestors."""

    segments: list[int]
    parents: list[int | None]  # of each of those
    bounds: Tensor  # where each begins if they are laid end to end, and where the last ends
    host_bounds: Tensor


# Every layer gets the same tensors, by which the package knows not to work its chunks out again.
@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _levels(lengths: tuple[int, ...], parents: tuple[int | None, ...], device: torch.device) -> list[_Level]:
    """Sort a tree's segments, given by their lengths and parents, into its levels from the roots down."""
    depths: list[int] = []
    by_depth = defaultdict(list)
    for index, parent in enumerate(parents):
        depths.append(0 if parent is None else depths[parent] + 1)
        by_depth[depths[index]].append(index)
    levels = []
    for segments in by_depth.values():
        bounds = torch.tensor([0, *accumulate(lengths[index] for index in segments)])
        own_parents = [parents[index] for index in segments]
        levels.append(_Level(segments, own_parents, bounds.to(device, non_blocking=True), bounds))
    return levels
