"""A stand-in for CUDA graphs on a CPU."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape:
    """Like a CUDA graph, it keeps the memory and the numbers that each operator had, and refuses a read."""

    def record(self, forward):
        forward(lambda: None)
        with _Recording() as recording:
            result = forward(lambda: recording.pieces.append([]))
        return [partial(_replay, piece) for piece in recording.pieces], result


def counting(recorder, recorded):
    """`recorder`, which also adds the number of rows of each pass that it records to the list `recorded`."""

    class Counting(recorder):
        def record(self, forward):
            pieces, result = super().record(forward)
            recorded.append(len(result))
            return pieces, result

    return Counting


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.pieces = [[]]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags
        results = operator(*args, **kwargs or {})
        if not operator.is_view:
            # A detached tensor stays with its memory when a parameter gets other `data`.
            frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, results))
            self.pieces[-1].append((operator, *frozen))
        return results


def _replay(piece):
    for operator, args, kwargs, results in piece:
        for target, value in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
            target.copy_(value)
