"""Making the default process group, from torchrun's variables or for this process alone."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from torchft.errors import TrainingError, UserError

# Ranks start at different times, however short the timeout for a running job is.
SHORTEST_JOIN = timedelta(seconds=60)

_users = 0  # of a default group that was made here


@contextmanager
def default_group(backend: str, timeout: timedelta) -> Iterator[None]:
    """The caller's group, or one that lasts until the last of the open Trainers is closed."""
    global _users
    if dist.is_initialized() and not _users:
        yield
        return
    if not dist.is_initialized():
        _start(backend, timeout)
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            dist.destroy_process_group()


def _start(backend: str, timeout: timedelta) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UserError(
            f"WORLD_SIZE is set without {', '.join(missing)}. "
            "Start the ranks with run_train.sh or torchrun, or unset WORLD_SIZE to train in one process"
        )
    patience = max(timeout, SHORTEST_JOIN)
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store = dist.PrefixStore("torchft", store)
    store = dist.PrefixStore(_agree_on_attempt(store, rank, size, patience), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _agree_on_attempt(store: dist.Store, rank: int, size: int, patience: timedelta) -> str:
    """A key prefix that all ranks share and that no earlier group has used.

    torchrun's store outlives a restart, with the addresses of dead ranks in it. Its restart count would
    not do as the prefix: a node that joined late has another.
    """
    if rank == 0:
        attempt = str(store.add("attempts", 1))
        tokens = store.multi_get([f"{attempt}/seat/{other}" for other in range(1, size)])
        for seated in tokens:
            store.set(seated.decode(), attempt)
        return attempt
    token, deadline = uuid.uuid4().hex, time.monotonic() + patience.total_seconds()
    while not store.check([token]):
        if time.monotonic() > deadline:
            raise TrainingError(f"not all {size} ranks started within {patience.total_seconds():g} s")
        store.set(f"{store.add('attempts', 0)}/seat/{rank}", token)
        time.sleep(0.05)
    return store.get(token).decode()
