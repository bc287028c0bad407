"""Runs a function over many items in other processes, and gives the results in order.

The processes are loky's, which are new interpreters. multiprocessing would either fork, which is unsafe
beside threads and CUDA, or import the caller's script again, which starts its training a second time.

This module imports little, since the workers start one after another, and each must import it first.
"""

import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchft.errors import TorchftError

_BYTES_PER_WORKER = 2 * 2**20  # about what one tokenizes in the time that it takes to start
_MOST_WORKERS = 32

_function: Callable[[Any], Any]  # in a worker, what it calls on each item


def worker_count(size: int) -> int:
    """Return how many processes `size` bytes of data are worth."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, size // _BYTES_PER_WORKER, _MOST_WORKERS))


@contextmanager
def parallel_map(
    function: Callable[[Any], Any], workers: int
) -> Iterator[Callable[[Iterable[Any]], Iterator[Any]]]:
    """Give a function like `partial(map, function)` that runs in `workers` processes, or for 1 in this one.

    `function` is sent to each worker once. Leaving the block ends the workers, whatever they are doing.
    """
    if workers == 1:
        yield partial(map, function)
        return
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(os.getpid(), pickle.dumps(function)),
        # The safe path keeps a user's random.py, say, in the working folder from standing in for Python's.
        env={"TOKENIZERS_PARALLELISM": "false", "PYTHONSAFEPATH": "1"},
    )

    def map_in_order(items: Iterable[Any]) -> Iterator[Any]:
        # The pool's own `map` would take all the items, the whole dataset, into memory at once.
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    try:
        yield map_in_order
    except BrokenExecutor as error:
        raise TorchftError(
            "a tokenizing process ended unexpectedly. If it printed nothing, the machine may be out of memory"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int, pickled_function: bytes) -> None:
    """Prepare a new worker process, whose parent has the process id `parent`."""
    global _function
    os.setsid()  # Ctrl-C and torchrun's signals go to a process group, and are meant for the parent
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    _function = pickle.loads(pickled_function)


def _exit_after(parent: int) -> None:
    """End this worker once its parent has been killed. It would otherwise wait for work for ever."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _call(item: Any) -> Any:
    """Call the worker's function on one item. Only this function's name is sent with each item."""
    return _function(item)
