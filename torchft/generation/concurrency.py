"""Calls a user's functions, such as scorers and tools, so that the slow ones can wait at the same time.

All `async` functions run on one event loop, which has a thread of its own and lasts as long as the process.
So a client that is bound to a loop works from step to step, and the program may have a running loop itself,
as a notebook has.
"""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any

from torchft.config.sections import FunctionsConfig


class CallTimedOut(Exception):
    """`CallTimedOut` says that a call outlasted its time limit. A function's own TimeoutError is not one."""


class EndedCall(Future[Any]):
    """An `EndedCall` is the future of a call that was over when it was handed out, whatever the timing."""


class Caller:
    """A `Caller` calls users' functions under the limit on concurrency and the time limit of [functions].

    | The function                     | Runs on                                | Under the limits |
    | is `async`                       | the event loop                         | yes              |
    | is plain, with functions.threads | a thread of its own                    | yes              |
    | is plain                         | the caller's thread, inside `submit`   | no               |

    A plain function may return an awaitable, as a lambda around an `async` function does. That is awaited on
    the event loop, under the limits.
    """

    def __init__(self, config: FunctionsConfig | None = None) -> None:
        self._config = config or FunctionsConfig()
        self._slots = asyncio.Semaphore(self._config.concurrency)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start `function(*args, **kwargs)`, and return the future of its result.

        The future raises what the function raised, which may be SystemExit, or else `CallTimedOut`. The time
        limit counts from the call's start, and not while it waits for its turn. Cancelling the future cancels
        an `async` call. A thread cannot be stopped, so it goes on, but does not keep the process alive.
        """
        call = partial(function, *args, **kwargs)
        if inspect.iscoroutinefunction(function):
            return self._in_background(call)
        if self._config.threads:
            return self._in_background(partial(_call_on_a_thread, call))
        outcome = _call_now(call)
        if outcome.exception() is None and inspect.isawaitable(outcome.result()):
            return self._in_background(outcome.result)
        return outcome

    def _in_background(self, make_awaitable: Callable[[], Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._await_within_limits(make_awaitable), _event_loop())

    async def _await_within_limits(self, make_awaitable: Callable[[], Any]) -> Any:
        """Wait for a free slot, and then for the result of `make_awaitable()`, until the time limit."""
        seconds = self._config.timeout_seconds
        async with self._slots:
            task = asyncio.ensure_future(make_awaitable())
            try:
                # Not `wait_for`, which waits on for a function that ignores its cancellation.
                finished, _ = await asyncio.wait([task], timeout=seconds)
            finally:
                task.cancel()
        if not finished:
            raise CallTimedOut(f"no result after {seconds:g} s")
        if task.cancelled():  # passed on as it is, this would read as if our caller had cancelled the future
            raise RuntimeError("the function raised asyncio.CancelledError")
        return task.result()


def _call_now(call: Callable[[], Any]) -> EndedCall:
    """Make a call on this thread, and return a finished future with its result or its exception."""
    outcome = EndedCall()
    try:
        outcome.set_result(call())
    except (Exception, SystemExit) as error:  # as from a reply's code, which a scorer may run
        outcome.set_exception(error)
    return outcome


async def _call_on_a_thread(call: Callable[[], Any]) -> Any:
    """Make a call on a new daemon thread. A pool's threads would hold up the process's exit if one hung."""
    ended: Future[Future[Any]] = Future()
    ended.set_running_or_notify_cancel()  # so that the thread can still finish it after a time-out
    threading.Thread(target=lambda: ended.set_result(_call_now(call)), daemon=True).start()
    result = (await asyncio.wrap_future(ended)).result()
    return await result if inspect.isawaitable(result) else result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the process's event loop for users' functions. The first call starts it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # asyncio gives these two to the task that raised them, and then also leaves the loop with them.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="torchft-event-loop", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_event_loop.cache_clear)  # a child does not inherit the loop's thread
