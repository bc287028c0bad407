"""Keeps what recomputed blocks save in pinned host memory. The copies run beside the next block's work."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

# torch rounds a pinned allocation up to a power of two, and reuses it for that size only. Pieces of one such
# size waste little, and serve micro-batches of any length.
PIECE_BYTES = 2**25


@cache
def _copy_stream(device: torch.device) -> Any:
    """Make the one stream on which a device's copies to and from the host run."""
    return torch.get_device_module(device).Stream()


def host_buffer(like: Tensor) -> Tensor:
    """Allocate a tensor of the same shape and dtype on the host, pinned if `like` is on a GPU."""
    return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)


class _Offloaded:
    """A tensor that is saved for backward, and waits on the host. Making one starts its copy.

    Its device memory belongs to the compute stream, which must wait for a copy before it reuses that memory.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        self._device = tensor.device
        self._backend = torch.get_device_module(tensor.device)
        self._compute_stream = self._backend.current_stream()
        self._on_device: Tensor | None = tensor.detach().contiguous()
        pieces = _pieces(self._on_device)
        self._on_host = [host_buffer(piece) for piece in pieces]
        self._start_copy(self._on_host, pieces)

    def __del__(self) -> None:
        # A copy may still be running, as when the block had no backward. Its memory must outlast that.
        if hasattr(self, "_copied") and self._on_device is not None:
            self._copied.wait(self._compute_stream)

    def prefetch(self) -> None:
        """Start copying the tensor back to the device, unless it is there."""
        if self._on_device is None:
            self._on_device = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._start_copy(_pieces(self._on_device), self._on_host)

    def take(self) -> Tensor:
        """Hand over the tensor on the device, once any copy is done. This object then has only the host's."""
        self.prefetch()
        self._copied.wait(self._compute_stream)
        tensor = self._on_device
        self._on_device = None
        assert tensor is not None
        return tensor

    def _start_copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Queue copies on the copy stream, after all the work that the compute stream has so far."""
        stream = _copy_stream(self._device)
        stream.wait_stream(self._compute_stream)
        with self._backend.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
            self._copied = self._backend.Event()
            self._copied.record()


def _pieces(tensor: Tensor) -> list[Tensor]:
    """Cut a contiguous tensor into flat views of at most `PIECE_BYTES`."""
    return list(tensor.view(-1).split(PIECE_BYTES // tensor.itemsize))


class HostOffload:
    """Moves the tensors that blocks save to the host and back, for one forward pass and its backward."""

    def __init__(self) -> None:
        self._newest: list[_Offloaded] = []

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Surround one block's forward, and offload what it saves.

        The previous block's tensors leave during this block's forward, and return during its backward.
        """
        saved: list[_Offloaded] = []
        previous = self._newest
        self._newest = saved

        def pack(tensor: Tensor) -> Tensor | _Offloaded:
            if tensor.ndim < 2:  # such as a kernel's random state
                return tensor
            saved.append(_Offloaded(tensor))
            return saved[-1]

        def unpack(packed: Tensor | _Offloaded) -> Tensor:
            """Bring a saved tensor back to the device, and start fetching those of the block before."""
            if isinstance(packed, Tensor):
                return packed
            tensor = packed.take()
            for each in previous:
                each.prefetch()
            return tensor

        with saved_tensors_hooks(pack, unpack):
            yield
        for each in previous:  # their copies have had this block's time, so free their device memory
            each.take()


def from_host(x: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, unless it is there. Through pinned memory, the host need not wait."""
    if x.is_cpu and device.type == "cuda":
        x = x.pin_memory()
    return x.to(device, non_blocking=True)
