"""This module lets ranks agree on small things over the CPU: flags, shared errors and a heartbeat.

Its collectives have a process group of their own, apart from the training traffic.
"""

import resource
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchft.errors import TorchftError, TrainingError, UserError
from torchft.seeds import derive_seed

T = TypeVar("T")

# Ranks start at different times, however short the timeout for a running job is.
MIN_JOIN_TIMEOUT = timedelta(seconds=60)

_SOCKETS_PER_RANK = 7  # one to each peer for each of up to six gloo groups, and one for the store
_BEAT_SECONDS = 0.1
WAKE = signal.SIGURG  # interrupts the main thread. It is ignored by default, so a late one does no harm


class Ranks:
    """A handle for small collectives among all ranks of the job, on a gloo group of its own.

    With `alone`, or without torch.distributed, the job is this process alone. Making a Ranks is a collective,
    as is every method. Use each instance from one thread at a time.
    """

    def __init__(self, timeout: timedelta | None = None, *, alone: bool = False) -> None:
        alone = alone or not dist.is_initialized()
        self.rank = 0 if alone else dist.get_rank()
        self.size = 1 if alone else dist.get_world_size()
        self.group = None
        self.shared_error: Exception | None = None  # the last that `sync_errors` has raised, as on all ranks
        if self.size > 1:
            raise_open_file_limit(self.size)
            self.group = dist.new_group(backend="gloo", timeout=timeout)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. The values must be picklable."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each of the `flags`, whether some rank has set it."""
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes, group=self.group)
        return (votes > 0).tolist()

    def all_equal(self, *facts: int | str) -> bool:
        """Return whether every rank gives the same `facts`. It costs one all-reduce of their hash."""
        digest = derive_seed(*facts)
        bounds = torch.tensor([digest, -digest])  # one MAX then gives both the largest and the smallest
        if self.size > 1:
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group=self.group)
        return int(bounds[0]) == -int(bounds[1])

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Wait for all ranks after the block, and fail on all if it failed on one.

        The block must contain no collective, since a rank that fails would never reach it.
        """
        try:
            yield
        except Exception as error:
            # The ranks that did not fail make the same two collectives below.
            self.any(True)
            if isinstance(error, TorchftError):
                self.all_gather((type(error), str(error)))
            else:
                self.all_gather((TrainingError, f"{type(error).__name__}: {error}"))
            self.shared_error = error
            raise
        if not self.any(False)[0]:
            return
        for rank, failure in enumerate(self.all_gather(None)):
            if failure is not None:
                kind, message = failure
                self.shared_error = kind(f"rank {rank}: {message}")
                raise self.shared_error

    def close(self) -> None:
        """Destroy the gloo group, if there is one."""
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
        self.group = None

    @contextmanager
    def slow_phase(self, on_beat: Callable[[], None] | None = None) -> Iterator[None]:
        """Run a block that may outlast the collectives' timeout, and share its errors as `sync_errors` does.

        The timeout then applies only to a rank whose heartbeat stops. The block must not use these ranks, or
        contain another `slow_phase()`. `on_beat` may use them: while any rank is in the block, all call it
        together, several times a second and from another thread.
        """
        failure = None
        heartbeat = _heartbeat(self, on_beat) if self.size > 1 or on_beat else nullcontext()
        with heartbeat:
            try:
                yield
            except Exception as error:
                failure = error
        with self.sync_errors():
            if failure is not None:
                raise failure


@contextmanager
def _heartbeat(ranks: Ranks, on_beat: Callable[[], None] | None) -> Iterator[None]:
    """Run short collectives on `ranks` from a thread, until every rank has left the block.

    The timeout then applies to each beat and not to the block, which tells a slow rank from a lost one.
    """
    done = threading.Event()
    failures: list[RuntimeError] = []
    can_wake = threading.current_thread() is threading.main_thread()

    def beat() -> None:
        """Vote with the other ranks until all are done. If a vote fails, interrupt the main thread."""
        try:
            while ranks.any(not done.wait(_BEAT_SECONDS))[0]:
                if on_beat:
                    on_beat()
        except RuntimeError as error:
            failures.append(error)
            # The block may be waiting for a file lock that a frozen rank holds. Only a signal ends that.
            while can_wake and not done.wait(_BEAT_SECONDS):
                signal.pthread_kill(threading.main_thread().ident or 0, WAKE)

    def raise_if_lost() -> None:
        """Raise if one of the heartbeat's collectives has failed, which means that a rank is lost."""
        if failures:
            raise TrainingError("another rank has died or stopped responding") from failures[0]

    def wake(*_: object) -> None:
        """Handle the WAKE signal in the main thread: if a rank is lost, end the block with an error."""
        if failures and not done.is_set():
            done.set()
            raise_if_lost()

    previous = signal.signal(WAKE, wake) if can_wake else None
    thread = threading.Thread(target=beat, name="torchft-heartbeat", daemon=True)
    thread.start()
    try:
        yield
        done.set()
        thread.join()
        raise_if_lost()
    finally:
        done.set()  # an interrupt leaves without waiting for the others
        if can_wake:
            signal.signal(WAKE, previous)


def raise_open_file_limit(ranks: int) -> None:
    """Raise this process's limit on open files, so that it can hold its sockets to `ranks` ranks.

    The usual soft limit of 1,024 is reached at about 200 ranks. A hard limit that is too low is an error.
    """
    sockets = _SOCKETS_PER_RANK * ranks  # the margins below are for a process's other files
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < sockets + 64:
        raise UserError(
            f"{ranks} ranks need about {sockets + 64} open files each, and the hard limit is {hard}. "
            "Raise it with ulimit -Hn, or in the settings of the container or the scheduler"
        )
    if soft < sockets + 512:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, sockets + 1024), hard))
