"""How the nodes find each other, and what they tell each other."""

import json
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed
from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from torchft.distributed.ranks import MIN_JOIN_TIMEOUT, raise_open_file_limit
from torchft.errors import TrainingError, UserError
from torchft.launcher.environment import LaunchSettings
from torchft.time_limit import call_with_time_limit

T = TypeVar("T")

LOOPBACK = ("localhost", "127.0.0.1")
_RUN_ID = "torchft"


def _ask_host(request: Callable[[], T]) -> T:
    """Make a request of the host's store, with a time limit. The store's own misses a frozen host."""
    try:
        return call_with_time_limit(request, MIN_JOIN_TIMEOUT.total_seconds())
    except (TimeoutError, dist.DistError) as error:
        raise RendezvousConnectionError("the host does not answer") from error


class _Backend(C10dRendezvousBackend):
    """torch's rendezvous backend, with a time limit on each of its requests."""

    def get_state(self) -> Any:
        return _ask_host(super().get_state)

    def set_state(self, state: bytes, token: Any = None) -> Any:
        return _ask_host(partial(super().set_state, state, token))


class _Node(NamedTuple):
    """What a node tells the others about itself. In sorted order, the host comes first."""

    is_guest: bool
    torch_number: int
    ranks: int


class Rendezvous:
    """The meeting of a job's nodes, by torchrun's c10d rendezvous.

    This node hosts it if the endpoint is its own and free. Otherwise it waits for the host.
    """

    def __init__(self, job: LaunchSettings, timeout: timedelta) -> None:
        join_timeout = max(timeout, MIN_JOIN_TIMEOUT)
        listener = _listen(job.host, job.port)
        if listener is None:
            _await_host(job, join_timeout)
        self._is_host = listener is not None
        self._port = listener.getsockname()[1] if listener else job.port
        store = dist.TCPStore(
            job.host,
            self._port,
            is_master=self._is_host,
            timeout=MIN_JOIN_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        # A node is dropped after three missed heartbeats. Late nodes get the same time to join.
        heartbeat = round(min(5, max(1, timeout.total_seconds() / 10)))
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or torch would open a second store
        logging.getLogger("torch.distributed.elastic").addHandler(logging.NullHandler())
        self._handler = DynamicRendezvousHandler.from_backend(
            _RUN_ID,
            store,
            _Backend(store, _RUN_ID),
            job.min_nodes,
            job.max_nodes,
            local_addr=socket.gethostname(),
            timeout=RendezvousTimeout(join=join_timeout, last_call=timedelta(seconds=3 * heartbeat)),
            keep_alive_interval=heartbeat,
        )

    def next_round(self, ranks_here: int) -> "Round":
        """Wait for the nodes to meet for the next start of the ranks, and return this node's place in it.

        The node that hosts the rendezvous is always node 0, since the job cannot outlive it anyway. With rank
        0 there, no other node can freeze or be cut off while it holds the run directory's lock.
        """
        info = self._handler.next_rendezvous()
        # torch has numbered the nodes in its own order. They exchange what is needed to number them again.
        this_node = _Node(is_guest=not self._is_host, torch_number=info.rank, ranks=ranks_here)
        info.store.set(f"node/{info.rank}", json.dumps(this_node))
        entries = info.store.multi_get([f"node/{number}" for number in range(info.world_size)])
        nodes = sorted(_Node(*json.loads(entry)) for entry in entries)
        position = nodes.index(this_node)
        world_size = sum(node.ranks for node in nodes)
        raise_open_file_limit(world_size)  # every rank connects to the host's store
        return Round(
            node=position,
            nodes=len(nodes),
            first_rank=sum(node.ranks for node in nodes[:position]),
            world_size=world_size,
            port=self._port,
            _store=info.store,
            _handler=self._handler,
        )


@dataclass
class Round:
    """One start of the job's ranks, with a key-value store that its nodes share while the host is up."""

    node: int  # this node's number
    nodes: int
    first_rank: int  # of this node
    world_size: int
    port: int
    _store: dist.Store
    _handler: DynamicRendezvousHandler
    reachable: bool = True  # False once the host has failed to answer

    def post(self, key: str, value: str = "yes") -> str:
        """Set `key` unless a node has set it already, and return the value that stands."""
        return self._try(lambda: self._store.compare_set(key, "", value).decode()) or value

    def read(self, key: str) -> str | None:
        """The value of `key`, or None if it is not set or the host is unreachable."""
        return self._try(lambda: self._store.get(key).decode() if self._store.check([key]) else None)

    def count(self, key: str, more: int = 0) -> int:
        """Add `more` to the counter `key`, and return the sum, or 0 if the host is unreachable."""
        return self._try(lambda: self._store.add(key, more)) or 0

    def has_waiting_nodes(self) -> bool:
        """Whether a new node is waiting to join the next round."""
        return bool(self._try(self._handler.num_nodes_waiting))

    def _try(self, request: Callable[[], T]) -> T | None:
        """Return the host's answer to `request`, or None. A host that has failed once is not asked again."""
        try:
            return _ask_host(request) if self.reachable else None
        except RendezvousConnectionError:
            self.reachable = False
            return None


def _listen(host: str, port: int) -> socket.socket | None:
    """Open the socket that makes this node the host, or return None if `host` is not this node's address.

    The result is also None if the port is taken, as by another launcher on the same machine.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        if host in LOOPBACK:
            return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
        socket.create_server(address, family=family).close()  # fails unless the address is this node's
        # On every interface, since a node's own name often resolves to loopback for itself.
        dual_stack = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual_stack else family
        return socket.create_server(
            ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual_stack
        )
    except OSError:
        return None


def _await_host(job: LaunchSettings, timeout: timedelta) -> None:
    """Wait until the node that hosts the rendezvous accepts connections. It may start after this one."""
    retrying = Retrying(
        retry=retry_if_exception_type(OSError),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(timeout),
        reraise=True,
    )
    try:
        retrying(socket.create_connection, (job.host, job.port), timeout=5).close()
    except OSError as error:
        # A name that does not resolve is a mistake in the settings, which no restart would mend.
        kind = UserError if isinstance(error, socket.gaierror) else TrainingError
        raise kind(
            f"nothing answers at {job.host}:{job.port} ({error}). "
            "RDZV_ENDPOINT must name one of the job's nodes, and a port that the others can reach"
        ) from None
