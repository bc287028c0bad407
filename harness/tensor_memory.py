"""Counts the bytes of live tensors, as a CUDA allocator would."""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMemory(TorchDispatchMode):
    """A dispatch mode that counts the bytes of live tensors, `now` and at their `peak`.

    It sees what operators return, and not the scratch space inside one.
    """

    def __init__(self):
        super().__init__()
        self.now = 0
        self.peak = 0
        self._sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.add(tree_leaves(result))
        return result

    def add(self, tensors):
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
                if id(storage) not in self._sizes:
                    self._sizes[id(storage)] = 0
                    weakref.finalize(storage, self._forget, id(storage))
                self.measure(storage)

    def measure(self, storage):
        if self._sizes.get(id(storage)) is not None:
            self.now += storage.nbytes() - self._sizes[id(storage)]
            self._sizes[id(storage)] = storage.nbytes()
            self.peak = max(self.peak, self.now)

    def exclude(self, tensor):
        """Stop counting a tensor, because it stands for one in host memory."""
        key = id(tensor.untyped_storage())
        self.now -= self._sizes.get(key, 0)
        self._sizes[key] = None
        return tensor

    def _forget(self, key):
        self.now -= self._sizes.pop(key) or 0


@contextmanager
def tensor_memory():
    """Count the tensors that are made inside the block, in the TensorMemory that this yields.

    FSDP frees and refills gathered weights by resizing their storage, which is no operator, so that is
    watched too.
    """
    memory, resize = TensorMemory(), torch.UntypedStorage.resize_

    def measured_resize(storage, size):
        resize(storage, size)
        memory.measure(storage)
        return storage

    with patch.object(torch.UntypedStorage, "resize_", measured_resize), memory:
        yield memory
