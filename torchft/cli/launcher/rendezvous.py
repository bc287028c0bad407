"""How the nodes find each other, and the notes that they leave for each other."""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousInfo
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from torchft.cli.launcher.job import Job
from torchft.errors import TrainingError, UserError
from torchft.parallel.group import SHORTEST_JOIN

T = TypeVar("T")

LOOPBACK = ("localhost", "127.0.0.1")
_RUN_ID = "torchft"


def _ask_host(request: Callable[[], T]) -> T:
    """A store's timeout covers a missing key but not a silent host, which blocks the caller for good."""
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.result(SHORTEST_JOIN.total_seconds())
    except (TimeoutError, dist.DistError) as error:
        raise RendezvousConnectionError("the host does not answer") from error


class _Backend(C10dRendezvousBackend):
    def get_state(self) -> Any:
        return _ask_host(super().get_state)

    def set_state(self, state: bytes, token: Any = None) -> Any:
        return _ask_host(partial(super().set_state, state, token))


class Rendezvous(DynamicRendezvousHandler):
    """torchrun's c10d rendezvous, with the node that hosts it always first.

    The job cannot outlive that node anyway. With rank 0 there, no other node that freezes or is cut off
    can take the run directory's lock with it.
    """

    is_host: bool
    port: int

    @property
    def use_agent_store(self) -> bool:
        """The ranks meet at the endpoint too, so that it is the only address that must resolve."""
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        info = super().next_rendezvous()
        info.store.set(f"is_host/{info.rank}", "1" if self.is_host else "0")
        answers = info.store.multi_get([f"is_host/{node}" for node in range(info.world_size)])
        rank = (info.rank - answers.index(max(answers))) % info.world_size
        assert info.bootstrap_store_info is not None
        return RendezvousInfo(info.store, rank, info.world_size, info.bootstrap_store_info)


def open_rendezvous(job: Job, timeout: timedelta) -> Rendezvous:
    """Host the endpoint if it is this node's and free, or else wait for the node that does."""
    patience = max(timeout, SHORTEST_JOIN)
    listener = _listen(job.host, job.port)
    if listener is None:
        _await_host(job, patience)
    port = listener.getsockname()[1] if listener else job.port
    store = dist.TCPStore(
        job.host,
        port,
        is_master=listener is not None,
        timeout=SHORTEST_JOIN,
        master_listen_fd=listener.detach() if listener else None,
    )
    # A node is given up after three missed heartbeats, and latecomers get as long again.
    heartbeat = round(min(5, max(1, timeout.total_seconds() / 10)))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or torch would open a second store
    rendezvous = Rendezvous.from_backend(
        _RUN_ID,
        store,
        _Backend(store, _RUN_ID),
        job.min_nodes,
        job.max_nodes,
        local_addr=socket.gethostname(),
        timeout=RendezvousTimeout(join=patience, last_call=timedelta(seconds=3 * heartbeat)),
        keep_alive_interval=heartbeat,
    )
    rendezvous.is_host, rendezvous.port = listener is not None, port
    return rendezvous


def _listen(host: str, port: int) -> socket.socket | None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        if host in LOOPBACK:
            return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
        socket.create_server(address, family=family).close()  # fails unless the address is this node's
        # On every interface, since a node's own name often resolves to loopback for itself.
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else family
        return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except OSError:
        return None


def _await_host(job: Job, patience: timedelta) -> None:
    deadline = time.monotonic() + patience.total_seconds()
    while True:
        try:
            socket.create_connection((job.host, job.port), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                kind = UserError if isinstance(error, socket.gaierror) else TrainingError
                raise kind(
                    f"nothing answers at {job.host}:{job.port} ({error}). "
                    "RDZV_ENDPOINT must name one of the job's nodes, and a port that the others can reach"
                ) from None
        time.sleep(0.5)


class Board:
    """Notes that the nodes of one round share. Once the host is out of reach, there are none."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self.reachable = True

    def post(self, key: str, note: str = "yes") -> str:
        """The first note under a key stays, and is returned."""
        return self.attempt(lambda: self._store.compare_set(key, "", note).decode()) or note

    def read(self, key: str) -> str | None:
        return self.attempt(lambda: self._store.get(key).decode() if self._store.check([key]) else None)

    def count(self, key: str, more: int = 0) -> int:
        return self.attempt(lambda: self._store.add(key, more)) or 0

    def attempt(self, request: Callable[[], T]) -> T | None:
        """The answer to a request that needs the host, if it comes."""
        try:
            return _ask_host(request) if self.reachable else None
        except RendezvousConnectionError:
            self.reachable = False
            return None
