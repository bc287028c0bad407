"""Settings of the whole process, which a command may change and a library may not."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager


def reuse_host_memory() -> None:
    """Fewer page faults: large tensors get huge pages, and glibc keeps freed memory for the next tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it at its first allocation
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's parameter numbers
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, -1)  # never


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector from searching torch's many objects, during the import and ever after."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
