"""Reads the accounts of the stand-in library, from inside a simulated process.

before = counts()
with tracing() as events:
    step()
print(counts().since(before).launches, events[:10])
"""

import ctypes
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_library = ctypes.CDLL(None)  # it was preloaded, so its symbols are the process's
_MOST_COMMUNICATORS = 1024


class Counts(NamedTuple):
    """What the process has asked of the device so far. The order is that of `struct counts` in stand_in.h."""

    launches: int  # of kernels, with Triton's and matmuls. Those in a graph count once, as it is recorded
    triton_launches: int
    matmuls: int  # a batched or grouped one is one
    copies: int
    memsets: int
    syncs: int  # times that the host waited for the device
    collectives: int
    captures: int  # CUDA graphs recorded
    replays: int
    capture_faults: int  # things done during a capture that a replay would get wrong
    uncomputed_launches: int  # with values: kernels whose results nobody worked out
    mallocs: int
    communicators: int  # that NCCL has made
    device_bytes: int  # held now, by torch's allocator and by NCCL
    peak_device_bytes: int
    pinned_bytes: int
    nccl_bytes: int

    def since(self, before: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, before, strict=True)))


class Communicator(NamedTuple):
    """One of NCCL's, and when it was made. The order is that of `struct ncclComm` in nccl.c."""

    ranks: int
    matmuls_before: int
    free_bytes_before: int


def counts() -> Counts:
    return Counts(*(ctypes.c_long * len(Counts._fields)).in_dll(_library, "simulated_counts"))


def communicators() -> list[Communicator]:
    """All that have been made, oldest first."""
    table = ctypes.c_long * len(Communicator._fields) * _MOST_COMMUNICATORS
    rows = table.in_dll(_library, "simulated_communicators")
    return [Communicator(*row) for row in rows[: counts().communicators]]


@contextmanager
def tracing() -> Iterator[list[str]]:
    """After the block, the list has a line for each thing that the device was asked to do, in order.

    A line starts with kernel, matmul, copy, memset, sync, collective, communicator, capture or replay.
    """
    events: list[str] = []
    with tempfile.NamedTemporaryFile("r") as file:
        _library.simulated_trace_to(file.name.encode())
        try:
            yield events
        finally:
            _library.simulated_trace_to(None)
        events += file.read().splitlines()


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph."""
    _library.simulated_is_capturing.restype = ctypes.c_bool
    return _library.simulated_is_capturing()


@contextmanager
def host_computes() -> Iterator[None]:
    """Declares that the caller will work out the results of all that this thread launches in the block."""
    _library.simulated_set_host_computes(True)
    try:
        yield
    finally:
        _library.simulated_set_host_computes(False)
